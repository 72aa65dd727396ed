"""A call's messages on their way out. The pipeline pushes, and gRPC's writes must be awaited."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

import grpc

_HIGH_WATER_BYTES = 1 << 16


class Outbox:
    def __init__(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._write = write
        self._messages: deque[bytes] = deque()
        self._bytes = 0
        self._writer: asyncio.Task[None] | None = None
        self._waiting: list[Callable[[], None]] = []
        self._is_closed = False

    @property
    def has_room(self) -> bool:
        return self._bytes < _HIGH_WATER_BYTES

    def put(self, message: bytes) -> None:
        if not self._is_closed:
            self._messages.append(message)
            self._bytes += len(message)
            self._writer = self._writer or asyncio.create_task(self._write_all())

    def when_drained(self, callback: Callable[[], None]) -> None:
        self._waiting.append(callback)

    async def until_drained(self) -> None:
        if self._writer is not None:
            await self._writer

    def close(self) -> None:
        self._is_closed = True
        if self._writer is not None:
            self._writer.cancel()

    async def _write_all(self) -> None:
        try:
            while self._messages:
                await self._write(self._messages[0])
                self._bytes -= len(self._messages.popleft())
        except grpc.aio.BaseError:  # The client has left, so the call is about to be cancelled.
            self._is_closed = True
            return
        self._writer = None
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            callback()
