"""Lets work be tried on the event loop, and given up before it could hold the loop for long.

What is slow in proportion to a text calls `spend` first. Outside a try, that does nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_chars_left: ContextVar[float | None] = ContextVar("chars_left", default=None)


class _Overspent(BaseException):
    """Like a cancellation, it is no failure, and must pass whatever handles those."""


def try_within(chars: int, work: Callable[[], T]) -> T | None:
    """None if the work was given up. It must be fit to be done again from the start."""
    token = _chars_left.set(chars)
    try:
        return work()
    except _Overspent:
        return None
    finally:
        _chars_left.reset(token)


def spend(chars: float) -> None:
    if (left := _chars_left.get()) is not None:
        if chars > left:
            raise _Overspent
        _chars_left.set(left - chars)
