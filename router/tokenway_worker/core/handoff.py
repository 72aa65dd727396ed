"""How a decode worker takes a request over from a prefill worker.

The prefill worker leaves the handoff in a numbered room behind its bootstrap port, and the decode
worker asks for that room. Either may come first, and each waits for the other up to a time limit.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc
from msgspec import Struct, msgpack

from tokenway.api.grpc.listening import address
from tokenway_worker.core.job import Bootstrap
from tokenway_worker.core.outputs import Prefilled
from tokenway_worker.errors import RefusalError, RequestError

_SERVICE, _METHOD = "tokenway.Bootstrap", "Take"
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # A restarted prefill worker must not inherit the pause that other requests' failures earned.
    ("grpc.use_local_subchannel_pool", 1),
]


class Handoff(Struct):
    prompt: list[int]
    prefilled: Prefilled
    state: bytes


@dataclass(slots=True)
class _Room:
    handoff: Handoff | None = None
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    taken: asyncio.Event = field(default_factory=asyncio.Event)
    visitors: int = 0


class Rooms:
    """The prefill worker's side."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._rooms: dict[int, _Room] = {}

    def add_to(self, server: grpc.aio.Server) -> None:
        methods = {_METHOD: grpc.unary_unary_rpc_method_handler(self._take, int, msgpack.encode)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])

    async def offer(self, number: int, handoff: Handoff) -> None:
        """Returns when a decode worker has taken the handoff."""
        with self._visit(number) as room:
            if room.handoff:
                raise RefusalError("bootstrap_room", f"{number} is in use by another request")
            room.handoff = handoff
            room.filled.set()
            try:
                async with asyncio.timeout(self._timeout):
                    await room.taken.wait()
            except TimeoutError:
                raise RequestError(
                    grpc.StatusCode.INTERNAL,
                    f"no decode worker came to bootstrap room {number} in {self._timeout:g} s",
                ) from None

    async def _take(self, number: int, _context: object) -> Handoff | None:
        with self._visit(number) as room:
            await room.filled.wait()
            room.taken.set()
            return room.handoff

    @contextmanager
    def _visit(self, number: int) -> Iterator[_Room]:
        room = self._rooms.setdefault(number, _Room())
        room.visitors += 1
        try:
            yield room
        finally:
            room.visitors -= 1
            if not room.visitors:
                del self._rooms[number]


async def fetch_handoff(bootstrap: Bootstrap, timeout: float) -> Handoff:
    """The decode worker's side."""
    target = address(bootstrap.host, bootstrap.port)
    # The scheme keeps a host name such as "unix" from being read as one.
    async with grpc.aio.insecure_channel(f"dns:///{target}", _CHANNEL_OPTIONS) as channel:
        take: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        take = channel.unary_unary(f"/{_SERVICE}/{_METHOD}")
        try:
            reply = await take(b"%d" % bootstrap.room, timeout=timeout, wait_for_ready=True)
        except grpc.aio.AioRpcError as error:
            raise RequestError(
                grpc.StatusCode.INTERNAL,
                f"no handoff from bootstrap room {bootstrap.room} at {target}: {error.details()}",
            ) from None
    return msgpack.decode(reply, type=Handoff)
