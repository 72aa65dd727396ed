"""Bounds how many requests are served at once, and how many may wait for that.

`Admission` keeps the queue and its order. Its counter keeps the numbers that the limits apply to.
"""

import asyncio
import math
from time import perf_counter
from typing import Protocol

from tokenway_pipeline.base.errors import OverloadError
from tokenway_pipeline.base.settings import AdmissionSettings
from tokenway_pipeline.ports.observer import Observer


class AdmissionCounter(Protocol):
    """`waiting_since` is when the head of the queue arrived, and infinity for an empty queue."""

    def take_place(self, waiting_since: float) -> bool:
        """Counts one more request as being served, if the limits allow it."""

    def free_place(self) -> None: ...

    def take_place_in_queue(self, queued: int) -> bool:
        """Whether one more may join the `queued` that wait."""

    def queue_changed(self, queued: int, waiting_since: float) -> None: ...

    def seconds_until_retry(self) -> float | None:
        """When a place may come free without a call of `free_place`. None if none can."""


class LocalCounter:
    """Counts the requests of this process alone."""

    def __init__(self, settings: AdmissionSettings) -> None:
        self._settings = settings
        self._active = 0
        self._bucket = [max(1.0, settings.per_second or 0), perf_counter()]

    def take_place(self, waiting_since: float) -> bool:
        if self._active >= self._settings.max_concurrent:
            return False
        if (rate := self._settings.per_second) and not take_from_bucket(self._bucket, rate):
            return False
        self._active += 1
        return True

    def free_place(self) -> None:
        self._active -= 1

    def take_place_in_queue(self, queued: int) -> bool:
        return queued < self._settings.queue_size

    def queue_changed(self, queued: int, waiting_since: float) -> None:
        pass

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
        self._queue: dict[asyncio.Future[None], float] = {}  # with, and in order of, arrival
        self._retry: asyncio.TimerHandle | None = None
        self.rejections = {"full": 0, "timeout": 0}

    @property
    def queued(self) -> int:
        return len(self._queue)

    def try_enter(self) -> bool:
        return not self._queue and self._counter.take_place(math.inf)

    async def wait_to_enter(self, observer: Observer) -> None:
        if self.try_enter():
            return
        if not self._counter.take_place_in_queue(len(self._queue)):
            self.rejections["full"] += 1
            raise OverloadError("the router is at its limit, and its queue is full")
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue[turn] = began = perf_counter()
        self._admit_queued()
        try:
            await asyncio.wait([turn], timeout=self._settings.queue_timeout)
        except asyncio.CancelledError:
            if turn.done():
                self.leave()
            raise
        finally:
            if self._queue.pop(turn, None) is not None:
                self._admit_queued()
            observer.waited("queued", perf_counter() - began)
        if not turn.done():
            self.rejections["timeout"] += 1
            raise OverloadError("the router is at its limit, and the wait in its queue ran out")

    def leave(self) -> None:
        self._counter.free_place()
        if self._queue:
            self._admit_queued()

    def _admit_queued(self) -> None:
        queue, counter = self._queue, self._counter
        while queue and counter.take_place(self._waiting_since()):
            turn = next(iter(queue))
            del queue[turn]
            turn.set_result(None)
        counter.queue_changed(len(queue), self._waiting_since())
        if self._retry is not None:
            self._retry.cancel()
        if queue and (seconds := counter.seconds_until_retry()) is not None:
            self._retry = asyncio.get_running_loop().call_later(seconds, self._admit_queued)

    def _waiting_since(self) -> float:
        return next(iter(self._queue.values()), math.inf)
