"""Writes a reply straight to its socket. aiohttp's writer would cost a task wake-up a token."""

import asyncio
import fcntl
import termios
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache

from aiohttp import HttpVersion11, web

from tokenway.aiohttp_internals import AlreadySent, until_drained, write_state

# Events are held only until the loop has dealt with what it read, and never more than this.
_MOST_UNSENT_BYTES = 1 << 16
_POLL_SECONDS = 0.02
_NO_BYTES = bytes(4)


class WriteBatch:
    """The streams that got events in this turn of the loop.

    Each gets one write for all of them. Back to back, the writes also wake their readers less.
    """

    __slots__ = ("_loop", "_wires")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._wires: list[Wire] = []

    def add(self, wire: "Wire") -> None:
        if not self._wires:
            self._loop.call_soon(self._flush)
        self._wires.append(wire)

    def _flush(self) -> None:
        wires, self._wires = self._wires, []
        for wire in wires:
            wire.flush()


class Wire:
    """The body of one streamed reply."""

    __slots__ = (
        "_batch",
        "_chunked",
        "_drain",
        "_head",
        "_request",
        "_transport",
        "_unsent",
        "_waiting",
        "_write_state",
    )

    def __init__(self, request: web.Request, headers: Mapping[str, str], batch: WriteBatch) -> None:
        self._request = request
        self._transport = request.transport
        self._write_state = write_state(request)
        self._batch = batch
        self._chunked = request.version >= HttpVersion11
        framing = {"Transfer-Encoding": "chunked"} if self._chunked else {}
        self._head = _head({**headers, **framing}, _stays_open(request))
        self._unsent = b""
        self._waiting: list[Callable[[], None]] = []
        self._drain: asyncio.Task[None] | None = None

    def write(self, events: bytes) -> bool:
        """False means that the client is not keeping up."""
        if not self._unsent:
            self._batch.add(self)
        self._unsent += events
        if len(self._unsent) > _MOST_UNSENT_BYTES:
            self.flush()
        return not self._write_state.writing_paused

    def flush(self, ending: bytes = b"") -> None:
        events, transport = self._unsent, self._transport
        if self._chunked and events:
            data = b"%b%x\r\n%b\r\n%b" % (self._head, len(events), events, ending)
        else:
            data = self._head + events + ending
        self._head = self._unsent = b""
        if data and transport is not None and not transport.is_closing():
            transport.write(data)

    def close(self, events: bytes) -> web.StreamResponse:
        if self._drain is not None:
            self._drain.cancel()
        self._unsent += events
        self.flush(b"0\r\n\r\n" if self._chunked else b"")
        return _SENT[_stays_open(self._request)]

    def when_drained(self, callback: Callable[[], None]) -> None:
        if not self._waiting:
            self._drain = asyncio.create_task(self._call_when_drained())
        self._waiting.append(callback)

    async def _call_when_drained(self) -> None:
        with suppress(ConnectionError):
            await until_drained(self._request)
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            callback()


def send_whole(request: web.Request, headers: dict[str, str], body: bytes) -> web.StreamResponse:
    transport, stays_open = request.transport, _stays_open(request)
    if transport is not None and not transport.is_closing():
        headers["Content-Length"] = str(len(body))
        transport.writelines((_head(headers, stays_open), body))
    return _SENT[stays_open]


def _head(headers: Mapping[str, str], stays_open: bool) -> bytes:
    """No value holds a line break: each is the router's own, or has passed aiohttp's parser."""
    lines = "\r\n".join(map(": ".join, headers.items()))
    closing = "" if stays_open else "Connection: close\r\n"
    head = f"HTTP/1.1 200 OK\r\nDate: {_date(int(time.time()))}\r\n{lines}\r\n{closing}\r\n"
    return head.encode(errors="surrogateescape")


@lru_cache(maxsize=1)
def _date(seconds: int) -> str:
    return formatdate(seconds, usegmt=True)


def _stays_open(request: web.Request) -> bool:
    return request.keep_alive and request.version >= HttpVersion11


async def _before_closing(request: web.BaseRequest) -> None:
    # Once it is closed, a TLS connection drops what it has not sent within 30 seconds.
    if request.secure:
        await until_sent(lambda: [request.transport])


_SENT = {
    stays_open: AlreadySent(keep_alive=stays_open, before_closing=_before_closing)
    for stays_open in (False, True)
}


async def until_sent(transports: Callable[[], Iterable[asyncio.Transport | None]]) -> None:
    """Waits until slow clients have been sent the ends of replies that are complete."""
    while any(transport and _has_unsent(transport) for transport in transports()):
        # Looks twice: a fast reader can empty the kernel's queue just before the loop refills it.
        while any(transport and _has_unsent(transport) for transport in transports()):
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)


def _has_unsent(transport: asyncio.Transport) -> bool:
    if transport.get_write_buffer_size():
        return True
    # TLS does not count what it has encrypted. While any of that waits, so does the kernel's queue.
    if transport.get_extra_info("sslcontext") and (sock := transport.get_extra_info("socket")):
        with suppress(OSError, ValueError):  # The socket is closed, or the system is not Linux.
            return fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, _NO_BYTES) != _NO_BYTES
    return False
