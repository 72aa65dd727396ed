"""Lets work be tried on the event loop, and given up before it could hold the loop for long.

Each step that can be slow calls `spend` with an estimate of its time, which leans to the worst
case. Outside a try, that does nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

ALLOWED_MICROSECONDS = 20_000
_left: ContextVar[float | None] = ContextVar("microseconds_left", default=None)


class _Overspent(BaseException):
    """Like a cancellation, it is no failure, and must pass whatever handles those."""


def try_on_loop(work: Callable[..., T], *arguments: object) -> T | None:
    """None if the work was given up. It must be fit to be done again from the start."""
    token = _left.set(ALLOWED_MICROSECONDS)
    try:
        return work(*arguments)
    except _Overspent:
        return None
    finally:
        _left.reset(token)


def spend(microseconds: float) -> None:
    if (left := _left.get()) is not None:
        if microseconds > left:
            raise _Overspent
        _left.set(left - microseconds)
