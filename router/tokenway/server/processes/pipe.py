"""The link between a process and its parent: messages over a socket pair."""

import asyncio
import socket
from typing import Self, cast

from tokenway.peers.bus import MessageBus

_LENGTH_BYTES = 4
# What waits for a frozen process. Beyond it messages are dropped, which the bus can bear.
_MOST_WAITING_BYTES = 64 << 20


class Pipe(asyncio.Protocol):
    def __init__(self, bus: MessageBus, child: str | None) -> None:
        self._bus = bus
        self._child = child
        self._received = bytearray()
        self.reads = 0  # A peer's heartbeats keep it rising.
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @classmethod
    async def open(cls, end: socket.socket, bus: MessageBus, child: str | None = None) -> Self:
        """`child` is the name of the peer at the other end, unless that is the parent."""
        loop = asyncio.get_running_loop()
        return (await loop.create_unix_connection(lambda: cls(bus, child), sock=end))[1]

    def reaches(self, to: str) -> bool:
        return self._child is None or self._child.startswith(to)

    def send(self, data: bytes) -> None:
        transport = self._transport
        if not transport.is_closing() and transport.get_write_buffer_size() < _MOST_WAITING_BYTES:
            transport.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._bus.links.append(self)

    def connection_lost(self, _: Exception | None) -> None:
        self._bus.links.remove(self)
        self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        self.reads += 1
        received = self._received
        received += data
        while len(received) >= (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])):
            message = bytes(received[_LENGTH_BYTES:end])
            del received[:end]
            self._bus.receive(message, self)
