"""Every use of aiohttp beyond its documented interface.

Each saves CPU on the path of a request or a token, or does what aiohttp offers no way to do.
pyproject.toml caps aiohttp's version for this file. Run tests/router/test_aiohttp_internals.py
on a new release before you raise the cap.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, cast

from aiohttp import ClientResponse, StreamReader, web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.typedefs import Handler

# The server.


def bypass_routing(runner: web.AppRunner, handlers: Mapping[str, Handler]) -> None:
    """A plain POST to one of these paths skips routing and middleware. Call it before listening."""
    server: Any = runner.server
    by_routing: Handler = server.request_handler

    def handle(request: web.Request) -> Awaitable[web.StreamResponse]:
        is_plain = request.method == "POST" and "Expect" not in request.headers
        return (handlers.get(request.raw_path, by_routing) if is_plain else by_routing)(request)

    server.request_handler = handle


class Connection(web.RequestHandler):
    """Shows what a connection waits for, and tells a request of a fault in its body's framing."""

    __slots__ = ("_body", "drains", "has_partial_head", "refuse", "since", "state", "wire")
    refuse: Callable[[str], web.StreamResponse]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # aiohttp forgets its transport on closing it, though that stays open until all is sent.
        self.wire = cast(asyncio.Transport, transport)
        self.has_partial_head = False
        self.drains = 0  # how often the client has caught up
        self.state: object = None  # these two are for whoever watches it
        self.since = 0.0
        self._body: StreamReader | None = None
        super().connection_made(transport)

    @property
    def requests(self) -> int:
        return self._request_count

    @property
    def is_between_requests(self) -> bool:
        return self._waiter is not None and not self._messages

    def data_received(self, data: bytes) -> None:
        before = self._request_count
        super().data_received(data)
        if self._request_count == before:
            if self.is_between_requests and data.strip():
                self.has_partial_head = True
            return
        self.has_partial_head = False
        message, body = self._messages[-1]
        if isinstance(message, RawRequestMessage):
            self._body = None if body.is_eof() else body
        elif self._body is not None and not self._body.is_eof():
            # aiohttp queues the error behind the request, which would wait for its body for ever.
            error = web.RequestPayloadError(message.message)
            self._body.feed_eof()  # First, or aiohttp's own reader would log the error as a crash.
            self._body.set_exception(error)

    def resume_writing(self) -> None:
        self.drains += 1
        super().resume_writing()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if isinstance(exc, HttpProcessingError):
            return self.refuse(exc.message)
        return super().handle_error(request, status, exc, message)


def watch_connections(runner: web.AppRunner, refuse: Callable[[str], web.StreamResponse]) -> None:
    """Call it before listening. `refuse` answers bytes that are not HTTP, given the cause."""

    class Server(web.Server):
        def __call__(self) -> Connection:
            connection = Connection(self, loop=self._loop, **self._kwargs)
            connection.refuse = refuse
            return connection

    runner.server.__class__ = Server


def open_connections(runner: web.AppRunner) -> list[Connection]:
    return cast(list[Connection], runner.server.connections if runner.server else [])


# A request's body.


def body_if_arrived(request: web.Request) -> bytes:
    """A small body comes with its headers. Empty for any other, and for one that has been read."""
    content = request.content
    # A compressed one is unpacked as it is read.
    is_here = content.is_eof() and "Content-Encoding" not in request.headers
    if is_here and content.total_bytes <= request.client_max_size:
        return content.read_nowait()
    return b""


def abandon_body(request: web.Request) -> None:
    """For one that cannot be read. aiohttp would read on, and log the failure as a crash."""
    request.protocol.close()  # What else comes is dropped.
    request.content.feed_eof()


# A reply that is written straight to the socket.


class WriteState(Protocol):
    @property
    def writing_paused(self) -> bool:
        """Whether the client has fallen behind."""


def write_state(request: web.Request) -> WriteState:
    """An object to keep, so that asking after each token takes no further call."""
    return request.protocol


async def until_drained(request: web.Request) -> None:
    await request.writer.drain()


class AlreadySent(web.StreamResponse):
    """Makes aiohttp write nothing, and keep or close the connection. It can be used many times."""

    def __init__(
        self, *, keep_alive: bool, before_closing: Callable[[web.BaseRequest], Awaitable[None]]
    ) -> None:
        super().__init__()
        self._stays_open = keep_alive
        self._before_closing = before_closing

    @property
    def keep_alive(self) -> bool:
        return self._stays_open

    async def prepare(self, request: web.BaseRequest) -> None:
        if not self._stays_open:
            await self._before_closing(request)

    async def write_eof(self, data: bytes = b"") -> None:
        pass


# A worker's reply.

_pushes: dict[StreamReader, "_Push"] = {}


async def push_body(response: ClientResponse, take: Callable[[bytes], None]) -> None:
    """Gives `take` the bytes as they come, with no task woken for each, until the body's end.

    `take` runs inside the socket's callback, and must not raise.
    """
    content = response.content
    while data := content.read_nowait():
        take(data)
    if content.at_eof():
        return
    push = _pushes[content] = _Push(take)
    content.__class__ = _PushingReader  # aiohttp has no way to ask for a reader of one's own.
    if "Transfer-Encoding" in response.headers and "Content-Encoding" not in response.headers:
        push.stand_before(content._protocol)
        content.on_eof(push.step_aside)  # The connection can be reused before this task wakes.
    try:
        # Bytes come this way only if a later aiohttp feeds its reader by other means.
        while data := await content.readany():
            take(data)
    finally:
        push.step_aside()
        del _pushes[content]


class _Push:
    """Can read the socket ahead of aiohttp's parser, to spare it a stream's usual read.

    That is one whole chunk, where the last one ended. It would leave the parser as it was.
    """

    __slots__ = ("_is_between_chunks", "_protocol", "ended_chunk", "take")

    def __init__(self, take: Callable[[bytes], None]) -> None:
        self.take = take
        self.ended_chunk = False  # whether that is the last thing that the parser did
        self._is_between_chunks = False
        self._protocol: Any = None

    def stand_before(self, protocol: Any) -> None:
        self._protocol = protocol
        protocol.data_received = self._data_received
        self._tell_transport()

    def step_aside(self) -> None:
        if self._protocol is not None:
            del self._protocol.data_received
            self._tell_transport()
            self._protocol = None

    def _tell_transport(self) -> None:
        """uvloop keeps the method that it found when it was given the protocol."""
        if (transport := self._protocol.transport) is not None and not transport.is_closing():
            transport.set_protocol(self._protocol)

    def _data_received(self, data: bytes) -> None:
        if self._is_between_chunks:
            size, _, rest = data.partition(b"\r\n")
            if size == b"%x" % (len(rest) - 2) and rest.endswith(_END_OF_EVENTS):
                self.take(rest[:-2])
                return
        self.ended_chunk = False
        type(self._protocol).data_received(self._protocol, data)
        self._is_between_chunks = self.ended_chunk and data.endswith(_END_OF_EVENTS)


# How a chunk of events ends, and no part of the next chunk's head does.
_END_OF_EVENTS = b"\n\r\n"


class _PushingReader(StreamReader):
    __slots__ = ()

    def feed_data(self, data: bytes, size: int = 0) -> bool:
        if data and (push := _pushes.get(self)):
            push.ended_chunk = False
            push.take(data)
        return False

    def begin_http_chunk_receiving(self) -> None:
        pass

    def end_http_chunk_receiving(self) -> None:
        if push := _pushes.get(self):
            push.ended_chunk = True
