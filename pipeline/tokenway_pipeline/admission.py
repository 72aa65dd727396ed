"""Bounds how many requests are served at once, and how many may wait for that."""

import asyncio
from time import perf_counter

from tokenway_pipeline.errors import OverloadError
from tokenway_pipeline.observing import Observer
from tokenway_pipeline.settings import AdmissionSettings


class Admission:
    def __init__(self, settings: AdmissionSettings) -> None:
        self._settings = settings
        self._active = 0
        self._queue: dict[asyncio.Future[None], float] = {}  # with, and in order of, arrival
        self._allowance = max(1.0, settings.per_second or 0)
        self._refilled = perf_counter()
        self._refill_timer: asyncio.TimerHandle | None = None
        self.rejections = {"full": 0, "timeout": 0}

    @property
    def queued(self) -> int:
        return len(self._queue)

    def try_enter(self) -> bool:
        return not self._queue and self._take_place()

    async def wait_to_enter(self, observer: Observer) -> None:
        if self.try_enter():
            return
        if not self._take_place_in_queue():
            self.rejections["full"] += 1
            raise OverloadError("the router is at its limit, and its queue is full")
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue[turn] = perf_counter()
        self._admit_queued()
        began = perf_counter()
        try:
            await asyncio.wait([turn], timeout=self._settings.queue_timeout)
        except asyncio.CancelledError:
            if turn.done():
                self.leave()
            raise
        finally:
            self._queue.pop(turn, None)
            observer.waited("queued", perf_counter() - began)
        if not turn.done():
            self.rejections["timeout"] += 1
            raise OverloadError("the router is at its limit, and the wait in its queue ran out")

    def leave(self) -> None:
        self._active -= 1
        self._admit_queued()

    def _take_place(self) -> bool:
        if self._active >= self._settings.max_concurrent:
            return False
        if (rate := self._settings.per_second) and not self._take_allowance(rate):
            return False
        self._active += 1
        return True

    def _take_allowance(self, rate: float, left_for_others: int = 0) -> bool:
        now, most = perf_counter(), max(1.0, rate)
        self._allowance = min(most, self._allowance + (now - self._refilled) * rate)
        self._refilled = now
        if self._allowance < min(most, 1 + left_for_others):
            return False
        self._allowance -= 1
        return True

    def _take_place_in_queue(self) -> bool:
        return len(self._queue) < self._settings.queue_size

    def _admit_queued(self) -> None:
        while self._queue and self._take_place():
            turn = next(iter(self._queue))
            del self._queue[turn]
            turn.set_result(None)
        if self._queue and (rate := self._settings.per_second):
            if self._refill_timer is not None:
                self._refill_timer.cancel()
            wait = max(0.001, (1 - self._allowance % 1) / rate)
            self._refill_timer = asyncio.get_running_loop().call_later(wait, self._admit_queued)
