"""Bounds how many requests are served at once, and how many may wait for that.

`Admission` keeps the queue and its order. Its counter keeps the numbers that the limits apply to.
"""

import asyncio
from time import perf_counter
from typing import Protocol

from tokenway_pipeline.base.errors import OverloadError
from tokenway_pipeline.base.settings import AdmissionSettings
from tokenway_pipeline.ports.observer import Observer
from tokenway_pipeline.traffic.queue import Claim, FairQueue, Turn

# Its future says whether it got a place, or was shed.
Queue = FairQueue[asyncio.Future[bool]]


class AdmissionCounter(Protocol):
    def take_place(self, queue: Queue) -> bool:
        """Counts the queue's first as being served, or else a newcomer, if the limits allow it."""

    def free_place(self) -> None: ...

    def must_shed(self, queue: Queue) -> bool:
        """Whether too many wait, so that the queue's last must go. Asked after each change."""

    def seconds_until_retry(self) -> float | None:
        """When a place may come free without a call of `free_place`. None if none can."""


class LocalCounter:
    """Counts the requests of this process alone."""

    def __init__(self, settings: AdmissionSettings) -> None:
        self._settings = settings
        self._active = 0
        self._bucket = [max(1.0, settings.per_second or 0), perf_counter()]

    def take_place(self, queue: Queue) -> bool:
        if self._active >= self._settings.max_concurrent:
            return False
        if (rate := self._settings.per_second) and not take_from_bucket(self._bucket, rate):
            return False
        self._active += 1
        return True

    def free_place(self) -> None:
        self._active -= 1

    def must_shed(self, queue: Queue) -> bool:
        return queue.count > self._settings.queue_size

    def seconds_until_retry(self) -> float | None:
        rate = self._settings.per_second
        return max(0.001, (1 - self._bucket[0] % 1) / rate) if rate else None


def take_from_bucket(
    bucket: "list[float] | memoryview[float]", rate: float, reserved: int = 0
) -> bool:
    """A token bucket is its allowance, and when that was refilled. `reserved` is for others."""
    now, most = perf_counter(), max(1.0, rate)
    bucket[0] = min(most, bucket[0] + (now - bucket[1]) * rate)
    bucket[1] = now
    if bucket[0] < min(most, 1 + reserved):
        return False
    bucket[0] -= 1
    return True


class Admission:
    def __init__(
        self, settings: AdmissionSettings, counter: AdmissionCounter | None = None
    ) -> None:
        self._settings = settings
        self._counter = counter or LocalCounter(settings)
        self._queue: Queue = FairQueue()
        self._retry: asyncio.TimerHandle | None = None
        self.rejections = {"full": 0, "timeout": 0}

    @property
    def queued(self) -> int:
        return self._queue.count

    def try_enter(self) -> bool:
        return not self._queue.count and self._counter.take_place(self._queue)

    async def wait_to_enter(self, observer: Observer, claim: Claim) -> Turn[asyncio.Future[bool]]:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        turn = self._queue.add(answer, claim, perf_counter())
        self._admit_queued()
        try:
            if turn.is_waiting:
                await self._wait(turn, observer)
        except asyncio.CancelledError:
            if answer.done() and answer.result():
                self.leave()
            raise
        if not answer.done():
            self.rejections["timeout"] += 1
            raise OverloadError("the router is at its limit, and the wait in its queue ran out")
        if not answer.result():
            self.rejections["full"] += 1
            raise OverloadError("the router is at its limit, and its queue is full")
        return turn

    def leave(self) -> None:
        self._counter.free_place()
        if self._queue.count:
            self._admit_queued()

    async def _wait(self, turn: Turn[asyncio.Future[bool]], observer: Observer) -> None:
        try:
            await asyncio.wait([turn.waiter], timeout=self._settings.queue_timeout)
        finally:
            if turn.is_waiting:
                self._queue.remove(turn)
                self._admit_queued()
            observer.waited("queued", perf_counter() - turn.due)

    def _admit_queued(self) -> None:
        queue, counter = self._queue, self._counter
        while queue.count and counter.take_place(queue):
            queue.serve(turn := queue.first())
            turn.waiter.set_result(True)
        while counter.must_shed(queue):
            queue.remove(turn := queue.last())
            turn.waiter.set_result(False)
        if self._retry is not None:
            self._retry.cancel()
        if queue.count and (seconds := counter.seconds_until_retry()) is not None:
            self._retry = asyncio.get_running_loop().call_later(seconds, self._admit_queued)
