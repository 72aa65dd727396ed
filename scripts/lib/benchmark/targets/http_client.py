"""An HTTP/1.1 client that only notes when bytes arrive, and leaves their framing for later.

aiohttp wakes a task for each token, which on two cores takes the CPU from the router.
"""

import asyncio
import re
from bisect import bisect_left
from itertools import accumulate
from typing import Any

from lib.benchmark.exchange import Recording
from lib.harness.processes import LOOPBACK, BenchmarkError

_END_OF_HEAD = b"\r\n\r\n"
# Neither JSON nor these servers' events hold a bare carriage return.
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_CONTENT_LENGTH = re.compile(rb"^content-length: *(\d+)", re.IGNORECASE | re.MULTILINE)


class HttpClient:
    def __init__(self, port: int) -> None:
        self._port = port
        self._all: list[_Connection] = []
        self._idle: list[_Connection] = []

    def close(self) -> None:
        for connection in self._all:
            connection.transport.abort()

    def frame(self, path: str, body: bytes, headers: dict[str, str]) -> bytes:
        lines = [
            f"POST {path} HTTP/1.1",
            f"Host: {LOOPBACK}:{self._port}",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            *(f"{name}: {value}" for name, value in headers.items()),
        ]
        return "\r\n".join(lines).encode() + _END_OF_HEAD + body

    async def send(self, request: bytes) -> Recording:
        """The reply as it was on the wire, for `unframe`."""
        recording = Recording()
        connection = await self._take_connection()
        await connection.exchange(request, recording)
        self._idle.append(connection)
        return recording

    async def _take_connection(self) -> "_Connection":
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        try:
            loop = asyncio.get_running_loop()
            _, connection = await loop.create_connection(_Connection, LOOPBACK, self._port)
        except OSError as error:
            raise BenchmarkError(f"cannot connect: {error}") from error
        self._all.append(connection)
        return connection


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        self._done: asyncio.Future[None] = asyncio.Future()
        self._done.set_result(None)

    def exchange(self, request: bytes, recording: Recording) -> asyncio.Future[None]:
        self._recording, self._done = recording, asyncio.Future()
        self._in_body, self._tail = False, b""
        self._bytes_left: int | None = None
        self.transport.write(request)
        return self._done

    def data_received(self, data: bytes) -> None:
        self._recording.add(data)
        if not self._in_body:
            head, found, data = self._recording.body.partition(_END_OF_HEAD)
            if not found:
                return
            self._in_body = True
            if length := _CONTENT_LENGTH.search(head):
                self._bytes_left = int(length[1])
        if self._bytes_left is None:
            self._tail = (self._tail + data[-len(_LAST_CHUNK) :])[-len(_LAST_CHUNK) :]
        else:
            self._bytes_left -= len(data)
        if (self._bytes_left == 0 or self._tail == _LAST_CHUNK) and not self._done.done():
            self._done.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._done.done():
            self._done.set_exception(BenchmarkError("the connection closed before the reply's end"))


def unframe(wire: Recording) -> Recording:
    """The body's chunks, each with the time of its last byte. Any status but 200 is an error."""
    data = wire.body
    start = data.index(_END_OF_HEAD) + len(_END_OF_HEAD)
    body = Recording(wire.sent_at)
    if _CONTENT_LENGTH.search(data, 0, start):
        body.pieces.append((wire.pieces[-1][0], data[start:]))
    else:
        piece_ends = list(accumulate(len(piece) for _, piece in wire.pieces))
        while size := int(data[start : (line_end := data.index(b"\r\n", start))], 16):
            end = line_end + 2 + size
            at, _ = wire.pieces[bisect_left(piece_ends, end)]
            body.pieces.append((at, data[end - size : end]))
            start = end + 2
    if (status := data[9:12].decode()) != "200":
        raise BenchmarkError(f"refused with {status}: {body.body[:300].decode(errors='replace')}")
    return body
