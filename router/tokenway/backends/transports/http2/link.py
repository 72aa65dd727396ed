"""The socket under one connection."""

import asyncio
import socket
from typing import Protocol, cast

from tokenway.backends.transports.http2.call import Call
from tokenway.backends.transports.http2.connection import Connection
from tokenway.backends.transports.http2.frames import ProtocolError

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
