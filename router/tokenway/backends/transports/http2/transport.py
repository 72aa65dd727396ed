"""The calls to one server, spread over as few sockets as its stream limit allows."""

import asyncio
import contextvars
import socket
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol, cast

from grpc import StatusCode

from tokenway.backends.address import Endpoint
from tokenway.backends.transports.http2.call import Call, too_large
from tokenway.backends.transports.http2.connection import Connection
from tokenway.backends.transports.http2.frames import ProtocolError
from tokenway.backends.transports.http2.headers import encode_fields, request_block
from tokenway.backends.transports.interface import (
    MAX_ATTEMPTS,
    MAX_MESSAGE_BYTES,
    OWN_FAULT,
    TRANSPORT_CLOSED,
    Listener,
    Metadata,
    Stream,
)
from tokenway.descriptors import is_own_shortage

# A host that vanishes is noticed after about a minute, whether or not it owes us an ACK.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 60_000,
}


class Pool(Protocol):
    """Decides which calls go on which link, and how long a link lives."""

    def on_ready(self, link: "Link") -> None: ...

    def on_refused(self, call: Call, details: str) -> None: ...

    def on_idle(self, link: "Link") -> None: ...


class Link(asyncio.Protocol):
    """Moves bytes between a socket and its `Connection`."""

    def __init__(self, pool: Pool) -> None:
        self.connection = Connection(self)
        self._loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[None] = self._loop.create_future()
        self.lost: asyncio.Future[str] = self._loop.create_future()  # with the reason
        self._pool = pool
        self._socket: asyncio.Transport | None = None
        self._unsent: list[bytes] = []
        self._drop_reason = ""

    def drop(self, reason: str) -> None:
        """Hang up. The calls hear of it on a later turn of the loop."""
        self.connection.retired = True
        if not self._drop_reason and self._socket is not None:
            self._drop_reason = reason
            # Not `close`, which waits on a peer that may never read. Not at once, so that what
            # was just written can leave.
            self._loop.call_soon(self._socket.abort)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        _keep_alive(transport.get_extra_info("socket"))
        self.connection.start()

    def data_received(self, data: bytes) -> None:
        if not self._drop_reason:
            try:
                self.connection.receive(data)
            except ProtocolError as error:
                self.drop(str(error))

    def connection_lost(self, exc: Exception | None) -> None:
        self._socket = None
        what = "the connection was lost"
        if not self.ready.done():
            what = "the server hung up before speaking HTTP/2; check the port and the TLS settings"
        detail = f" ({exc})" if exc else ""
        reason = self._drop_reason or self.connection.goaway_note or what + detail
        self.lost.set_result(reason)
        self.connection.end_calls(reason)

    def write(self, data: bytes) -> None:
        """The calls that start in one turn of the loop share one system call."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(data)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if self._socket is not None and not self._socket.is_closing():
            self._socket.write(b"".join(unsent))

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._loop.call_later(seconds, callback)

    def on_settings(self) -> None:
        if self.connection.has_room and not self.ready.done():
            self.ready.set_result(None)
            self._pool.on_ready(self)

    def on_refused(self, call: Call, details: str) -> None:
        self._pool.on_refused(call, details)

    def on_idle(self) -> None:
        self._pool.on_idle(self)


def _keep_alive(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):  # only Linux has them all
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Http2Transport:
    """A call that finds no room waits for a new connection, never for another call to end."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._tls = endpoint.tls.context(alpn=["h2"]) if endpoint.tls else None
        self._header_block = cache(partial(request_block, endpoint))
        self._links: list[Link] = []
        self._waiting: deque[Call] = deque()
        self._connecting: asyncio.Task[None] | None = None
        self._closed = False

    def open(
        self, method: str, request: bytes, listener: Listener, metadata: Metadata = ()
    ) -> Stream:
        block = self._header_block(method)
        call = Call(block + encode_fields(metadata) if metadata else block, request, listener)
        if len(request) > MAX_MESSAGE_BYTES:
            asyncio.get_running_loop().call_soon(call.end, *too_large("the request", len(request)))
            return call
        for link in self._links:
            if link.connection.has_room:
                link.connection.open(call)
                return call
        self._wait_for_connection(call)
        return call

    async def close(self) -> None:
        self._closed = True
        for link in self._links:
            link.drop(TRANSPORT_CLOSED[1])
        self._fail_waiting(*TRANSPORT_CLOSED)
        if self._connecting is not None:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        if self._links:
            await asyncio.wait([link.lost for link in self._links])

    def on_ready(self, link: Link) -> None:
        while self._waiting and link.connection.has_room:
            call = self._waiting.popleft()
            if call.listener is not None:
                link.connection.open(call)

    def on_refused(self, call: Call, details: str) -> None:
        if call.attempts < MAX_ATTEMPTS:
            self._wait_for_connection(call)
        else:
            call.end(StatusCode.UNAVAILABLE, f"refused {call.attempts} times: {details}")

    def on_idle(self, link: Link) -> None:
        """One idle connection is kept, so that load around the limit does not churn them."""
        others = (other.connection for other in self._links if other is not link)
        if link.connection.retired or any(other.has_room and not other.calls for other in others):
            link.drop(link.connection.goaway_note or "the connection was no longer needed")

    def _wait_for_connection(self, call: Call) -> None:
        self._waiting.append(call)
        if self._closed:
            self._fail_waiting(*TRANSPORT_CLOSED)
        elif self._connecting is None or self._connecting.done():
            # A connection serves every caller, and must not inherit the first one's context.
            context = contextvars.Context()
            self._connecting = asyncio.create_task(self._connect_for_waiting(), context=context)

    def _fail_waiting(self, code: StatusCode, details: str) -> None:
        while self._waiting:
            asyncio.get_running_loop().call_soon(self._waiting.popleft().end, code, details)

    async def _connect_for_waiting(self) -> None:
        while self._waiting:
            try:
                await self._connect()
            except Exception as error:  # a bad name or port is not even an OSError
                reason = str(error) or f"not ready within {self._endpoint.connect_timeout:g} s"
                details = f"cannot connect to {self._endpoint.authority}: {reason}"
                whose = OWN_FAULT if is_own_shortage(error) else ""
                self._fail_waiting(StatusCode.UNAVAILABLE, whose + details)

    async def _connect(self) -> None:
        """Return once the server's settings allow a call. gRPC resets streams sent before."""
        link = Link(self)
        try:
            async with asyncio.timeout(self._endpoint.connect_timeout):
                await asyncio.get_running_loop().create_connection(
                    lambda: link, self._endpoint.host, self._endpoint.port, ssl=self._tls
                )
                self._links.append(link)
                link.lost.add_done_callback(lambda _: self._links.remove(link))
                outcomes: list[asyncio.Future[Any]] = [link.ready, link.lost]
                await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not link.ready.done():
                link.drop("the connection was given up")
        if not link.ready.done():
            raise ConnectionError(link.lost.result())
