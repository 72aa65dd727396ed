"""Streams that run beside other work, to show how long that work holds their tokens up."""

import asyncio
import time
from itertools import pairwise

from benchmark.errors import BenchmarkError
from benchmark.exchange import Ask, Recording
from benchmark.through_router import RouterTarget

_POLL_SECONDS = 0.005


class SideStreams:
    def __init__(self) -> None:
        self._streams: dict[asyncio.Task[Recording], Recording] = {}
        self._watched_since = 0.0

    async def aclose(self) -> None:
        for task in self._streams:
            task.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)

    async def open(self, target: RouterTarget, ask: Ask) -> None:
        """Returns once the reply has begun."""
        recording = Recording()
        task = asyncio.create_task(target.send(ask, target.encode(ask), recording))
        self._streams[task] = recording
        while not (recording.pieces or task.done()):
            await asyncio.sleep(_POLL_SECONDS)

    def start_watching(self) -> None:
        self._watched_since = time.perf_counter()

    def longest_gap(self) -> float:
        """A stream that is still waiting counts too."""
        now, gaps = time.perf_counter(), []
        for task, recording in self._streams.items():
            if task.done():
                raise BenchmarkError(
                    f"a small stream ended early: {task.exception() or 'no error'}"
                )
            arrivals = [*(recording.sent_at + at for at, _ in recording.pieces), now]
            gaps += [end - start for start, end in pairwise(arrivals) if end > self._watched_since]
        return max(gaps)
