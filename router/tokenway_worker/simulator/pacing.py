"""Spends the time that a real engine would. Deadlines add up, so that late timers do not."""

import asyncio
from collections.abc import Callable
from time import monotonic

_TOKENS_PER_UNTIMED_STEP = 512
# A process that was frozen goes on at its usual pace, not in a burst.
_MAX_CATCH_UP_SECONDS = 0.1

Advance = Callable[[int], bool]
"""Generates up to so many tokens, and says whether the request is over."""


class PrefillQueue:
    """Prefills one prompt at a time, in order of arrival."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._free_at = 0.0

    async def run(self, seconds: Callable[[], float]) -> None:
        """`seconds` is asked when the turn comes, since earlier prompts change what is cached."""
        arrival = monotonic()
        async with self._turn:
            end = max(arrival, self._free_at) + seconds()
            try:
                if (remaining := end - monotonic()) > 0:
                    await asyncio.sleep(remaining)
            finally:
                self._free_at = min(end, monotonic())


class DecodeBatch:
    """Gives every running request one token a step, from a single timer."""

    def __init__(self, step_seconds: Callable[[int], float]) -> None:
        """`step_seconds` is given the number of running requests."""
        self._step_seconds = step_seconds
        self._members: dict[asyncio.Future[None], Advance] = {}
        self._loop_task: asyncio.Task[None] | None = None

    async def run(self, advance: Advance) -> None:
        done = asyncio.get_running_loop().create_future()
        self._members[done] = advance
        if self._loop_task is None:
            self._loop_task = asyncio.create_task(self._step_forever())
        try:
            await done
        finally:
            del self._members[done]
            if not self._members:
                self._loop_task.cancel()
                self._loop_task = None

    async def _step_forever(self) -> None:
        due = monotonic()
        while True:
            seconds = self._step_seconds(len(self._members))
            now = monotonic()
            due = max(due, now - _MAX_CATCH_UP_SECONDS) + seconds if seconds else now
            await asyncio.sleep(due - now)
            for done, advance in self._members.items():
                if not done.done() and advance(1 if seconds else _TOKENS_PER_UNTIMED_STEP):
                    done.set_result(None)
