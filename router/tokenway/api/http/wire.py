"""Writes a reply straight to its socket. aiohttp's writer would cost a task wake-up a token."""

import asyncio
import fcntl
import logging
import sys
import termios
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache

from aiohttp import HttpVersion11, web

from tokenway.aiohttp_internals import AlreadySent, until_drained, write_state
from tokenway_pipeline.base.lazy_bytes import LazyBytes, ReplyBytes

# Events are held only until the loop has dealt with what it read, and never more than this.
_MOST_UNSENT_BYTES = 1 << 16
_POLL_SECONDS = 0.02
_TURN_SECONDS = 0.002

logger = logging.getLogger(__name__)


class _Behind:
    writing_paused = True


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
        "_sending",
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
        self._unsent: ReplyBytes = b""
        self._sending: asyncio.Task[None] | None = None  # set while a long event is being sent
        self._waiting: list[Callable[[], None]] = []
        self._drain: asyncio.Task[None] | None = None

    def write(self, events: ReplyBytes) -> bool:
        """False means that the client is not keeping up."""
        if not self._unsent:
            self._batch.add(self)
        self._unsent += events
        if len(self._unsent) > _MOST_UNSENT_BYTES:
            self.flush()
        return not self._write_state.writing_paused

    def flush(self, ending: bytes = b"") -> None:
        events, transport = self._unsent, self._transport
        if not isinstance(events, bytes):
            if self._sending is None:
                self._write_state = _Behind()
                self._sending = asyncio.create_task(self._send_long_events())
            return
        if self._chunked and events:
            data = b"%b%x\r\n%b\r\n%b" % (self._head, len(events), events, ending)
        else:
            data = self._head + events + ending
        self._head = self._unsent = b""
        if data and transport is not None and not transport.is_closing():
            transport.write(data)

    async def _send_long_events(self) -> None:
        """What is written meanwhile adds itself to `_unsent`, which stays lazy until the end."""
        transport = self._transport
        try:
            while isinstance(self._unsent, LazyBytes) and self._unsent.parts:
                pieces, self._unsent = self._unsent.pieces(), LazyBytes()
                async for piece in in_turns(pieces):
                    if transport is None or transport.is_closing():
                        return
                    waiting, self._unsent = self._unsent, piece
                    self.flush()
                    self._unsent = waiting
                    await until_drained(self._request)
        except Exception as error:
            if not isinstance(error, ConnectionError):
                logger.exception("%s failed", self._request.path)
            if transport is not None:
                transport.abort()
        finally:
            self._unsent, self._sending, self._write_state = b"", None, write_state(self._request)

    async def close(self, events: ReplyBytes) -> web.StreamResponse:
        if self._drain is not None:
            self._drain.cancel()
        self._unsent += events
        if not isinstance(self._unsent, bytes):
            self.flush()
            assert self._sending is not None
            await self._sending
        self.flush(b"0\r\n\r\n" if self._chunked else b"")
        return _SENT[_stays_open(self._request)]

    def when_drained(self, callback: Callable[[], None]) -> None:
        if not self._waiting:
            self._drain = asyncio.create_task(self._call_when_drained())
        self._waiting.append(callback)

    async def _call_when_drained(self) -> None:
        if self._sending is not None:
            await asyncio.wait([self._sending])
        with suppress(ConnectionError):
            await until_drained(self._request)
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            callback()


async def in_turns(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Joins short pieces, and lets the loop turn, so that a fast reader holds up nobody."""
    held: list[bytes] = []
    size, began = 0, time.perf_counter()
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size > _MOST_UNSENT_BYTES:
            yield b"".join(held)
            held, size = [], 0
        if time.perf_counter() - began > _TURN_SECONDS:
            await asyncio.sleep(0)
            began = time.perf_counter()
    if size:
        yield b"".join(held)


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
    while any(transport and unsent_bytes(transport) for transport in transports()):
        # Looks twice: a fast reader can empty the kernel's queue just before the loop refills it.
        while any(transport and unsent_bytes(transport) for transport in transports()):
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)


def unsent_bytes(transport: asyncio.Transport) -> int:
    """0 once the router holds nothing. Until then, the kernel's queue is counted too."""
    size = transport.get_write_buffer_size()
    # TLS does not count what it has encrypted. While any of that waits, so does the kernel's queue.
    if (size or transport.get_extra_info("sslcontext")) and (
        sock := transport.get_extra_info("socket")
    ):
        with suppress(OSError, ValueError):  # The socket is closed, or the system is not Linux.
            queued = fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4))
            size += int.from_bytes(queued, sys.byteorder)
    return size
