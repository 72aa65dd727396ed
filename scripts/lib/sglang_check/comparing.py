"""Finds where two answers differ, field by field."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

ABSENT = "(absent)"
# New for each request, so only their types are compared. An error's wording is each side's own.
_VOLATILE = {"id", "created", "e2e_latency", "error"}
# The same float32 sums, in batches of other shapes.
_TOLERANCE = 2e-3


class Difference(NamedTuple):
    field: str
    """Such as `reply.choices[].text`."""
    engine: Any
    router: Any


def differences(engine: Any, router: Any, field: str = "") -> Iterator[Difference]:
    if isinstance(engine, dict) and isinstance(router, dict):
        for name in engine | router:
            theirs, ours = engine.get(name, ABSENT), router.get(name, ABSENT)
            if name in _VOLATILE and ABSENT not in (theirs, ours):
                theirs, ours = type(theirs), type(ours)
            yield from differences(theirs, ours, f"{field}.{name}".lstrip("."))
    elif isinstance(engine, list) and isinstance(router, list) and len(engine) == len(router):
        for theirs, ours in zip(engine, router, strict=True):
            yield from differences(theirs, ours, f"{field}[]")
    elif not _is_same(engine, router):
        yield Difference(field, engine, router)


def _is_same(engine: Any, router: Any) -> bool:
    if isinstance(engine, float) and isinstance(router, float):
        return math.isclose(engine, router, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return type(engine) is type(router) and engine == router
