import ast
from pathlib import Path

import tokenway_pipeline

FORBIDDEN = {"tokenway", "aiohttp", "grpc", "socket", "ssl", "uvloop", "smg_grpc_proto"}


def test_the_pipeline_imports_no_router_code_and_nothing_that_opens_sockets():
    paths = list(Path(tokenway_pipeline.__file__).parent.rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                assert FORBIDDEN.isdisjoint(name.split(".")[0] for name in names), path
