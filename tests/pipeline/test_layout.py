import ast
import re
from pathlib import Path

import tokenway_pipeline
from tokenway_pipeline.dialects import DIALECTS

PIPELINE = Path(tokenway_pipeline.__file__).parent


def routes_named_in(source):
    """By a path anywhere in the text, or by a dialect's class in the code."""
    paths = {path for path in DIALECTS if re.search(rf"(?<![\w/]){path}\b", source)}
    classes = {type(dialect).__name__ for dialect in DIALECTS.values()}
    return paths | classes & {getattr(node, "id", None) for node in ast.walk(ast.parse(source))}


def test_no_route_is_named_outside_the_dialects():
    outside = [p for p in PIPELINE.rglob("*.py") if not p.is_relative_to(PIPELINE / "dialects")]
    assert PIPELINE / "run.py" in outside
    named = {path.relative_to(PIPELINE): routes_named_in(path.read_text()) for path in outside}
    assert {path: names for path, names in named.items() if names} == {}


def test_a_named_route_is_found():
    assert routes_named_in('if path == "/generate": ChatDialect()') == {"/generate", "ChatDialect"}
