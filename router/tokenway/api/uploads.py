"""The request bodies that are on their way in, by either door: how long, and how much of them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

from tokenway.config.reliability import ClientLimits
from tokenway_pipeline.base.errors import TokenwayError

T = TypeVar("T")
# How long a body may have kept the router waiting, in all, once others need what it holds.
PRESSED_SECONDS = 5.0
# A body this small is never held back, and so never waits behind a large one.
_SMALL_BYTES = 256 << 10


class Upload:
    __slots__ = ("error", "has_turn", "silent_since", "size", "timer", "waited")

    def __init__(self) -> None:
        self.size = 0
        self.has_turn = False
        self.waited = self.silent_since = 0.0
        self.timer: asyncio.Timeout | None = None  # while it waits for its client
        self.error: TokenwayError | None = None

    async def receive(self, arrival: Awaitable[T]) -> T:
        self.silent_since = monotonic()
        try:
            async with asyncio.timeout(None) as self.timer:
                return await arrival
        except TimeoutError as error:
            raise self.error or error from None
        finally:
            self.timer = None

    def give_up(self, status: int, message: str, code: str = "request_body_stalled") -> None:
        if self.timer is not None and self.error is None:
            self.error = TokenwayError(status, message, code=code)
            self.timer.reschedule(0)


class Uploads:
    """Past the limit on their total size they take turns, so that each can still be completed."""

    def __init__(self, limits: ClientLimits) -> None:
        self.limits = limits
        self.size = 0
        self._open: set[Upload] = set()
        self._turn = asyncio.Lock()
        self._queued = 0

    @contextmanager
    def begin(self) -> Iterator[Upload]:
        self._open.add(upload := Upload())
        try:
            yield upload
        finally:
            self._open.remove(upload)
            self.size -= upload.size
            if upload.has_turn:
                self._turn.release()

    async def count(self, upload: Upload, size: int) -> None:
        """Returns when more of this body may be read."""
        upload.size += size
        self.size += size
        limit = self.limits.pending_body_bytes
        if self.size > limit and upload.size > _SMALL_BYTES and not upload.has_turn:
            self._queued += 1
            try:
                upload.has_turn = await self._turn.acquire()
            finally:
                self._queued -= 1
        if upload.has_turn and self.size <= limit:
            upload.has_turn = False
            self._turn.release()

    async def watch(self, is_draining: Callable[[], bool], is_crowded: Callable[[], bool]) -> None:
        stall = self.limits.body_stall
        period = min(stall, PRESSED_SECONDS) / 10
        while True:
            await asyncio.sleep(period)
            now, is_pressed = monotonic(), self._open and (self._queued or is_crowded())
            for upload in self._open:
                if upload.timer is None:
                    continue
                # By rounds and not by the clock, or the router's own lag would be held against it.
                upload.waited += period
                if now - upload.silent_since > stall:
                    cause = f"{stall:g} s (--stream-body-stall-timeout-secs)"
                    upload.give_up(408, f"the request body stalled for {cause}")
                elif upload.waited > PRESSED_SECONDS and is_draining():
                    upload.give_up(503, "the router is shutting down", "shutting_down")
                elif upload.waited > PRESSED_SECONDS and is_pressed:
                    upload.give_up(408, "the request body came too slowly for a busy router")
