"""Time, as selection sees it. A replay puts a simulated clock in the real one's place."""

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import Protocol


class Clock(Protocol):
    def time(self) -> float:
        """In seconds, from any start."""

    def call_later(self, delay: float, callback: Callable[[], object], /) -> asyncio.Handle: ...


class WallClock:
    """uvloop's own clock counts whole milliseconds, which is too coarse to time a prefill."""

    def time(self) -> float:
        return perf_counter()

    def call_later(self, delay: float, callback: Callable[[], object], /) -> asyncio.Handle:
        return asyncio.get_running_loop().call_later(delay, callback)
