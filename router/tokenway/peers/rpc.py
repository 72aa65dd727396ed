"""Runs a call on other peers, and waits until each has answered or is gone."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from tokenway.peers.bus import HEARTBEAT_SECONDS, HEARTBEATS_TO_EXPIRE, MessageBus
from tokenway.peers.messages import Method, RpcReply, RpcRequest

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _PendingCall:
    request: RpcRequest
    awaited: set[str]
    answers: dict[str, Any] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)

    def settle(self, peer: str, value: object = None) -> None:
        self.awaited.discard(peer)
        if value is not None:
            self.answers[peer] = value
        if not self.awaited:
            self.complete.set()


class Rpc:
    """Arguments and results are plain values, as in JSON."""

    def __init__(self, bus: MessageBus) -> None:
        self._bus = bus
        self._numbers = itertools.count()
        self._pending: dict[int, _PendingCall] = {}
        self._handlers: dict[str, Callable[..., Awaitable[Any]]] = {}
        # Kept for a while, so that a request which is repeated runs only once.
        self._handled: dict[tuple[str, int], asyncio.Task[Any]] = {}
        bus.on(RpcRequest, self._take_request)
        bus.on(RpcReply, self._take_reply)
        bus.at_heartbeat.append(self._repeat)
        bus.at_departure.append(self._give_up_on)

    def register(self, name: Method, handler: Callable[..., Awaitable[Any]]) -> None:
        self._handlers[name] = handler

    async def call(self, name: Method, *arguments: object, to: str = "") -> dict[str, Any]:
        """By peer. One that does not know the method, or answers None, is left out."""
        with self._asking(name, arguments, to) as pending:
            await pending.complete.wait()
        return pending.answers

    async def ask(self, peer: str, name: Method, *arguments: object) -> Any:
        """None if it does not know the method, or has left. TimeoutError if it falls silent."""
        answers = await self.call(name, *arguments, to=peer)
        if peer in self._bus.silent:
            raise TimeoutError
        return answers.get(peer)

    async def call_within(
        self, seconds: float, name: Method, *arguments: object
    ) -> tuple[dict[str, Any], set[str]]:
        """Calls every peer. Gives the answers, and the peers that are still awaited by then."""
        with self._asking(name, arguments, "") as pending, suppress(TimeoutError):
            async with asyncio.timeout(seconds):  # `wait_for` can swallow a cancellation.
                await pending.complete.wait()
        return pending.answers, pending.awaited

    @contextmanager
    def _asking(self, name: Method, arguments: Iterable[object], to: str) -> Iterator[_PendingCall]:
        request = RpcRequest(next(self._numbers), name, list(arguments))
        pending = _PendingCall(request, {peer for peer in self._bus.peers if peer.startswith(to)})
        if pending.awaited:
            self._bus.send(request, to)
        else:
            pending.complete.set()
        self._pending[request.number] = pending
        try:
            yield pending
        finally:
            del self._pending[request.number]

    def _take_request(self, sender: str, request: RpcRequest) -> None:
        key = (sender, request.number)
        if key not in self._handled:
            self._handled[key] = asyncio.create_task(self._handle(sender, request))
        elif self._handled[key].done():
            self._bus.send(self._handled[key].result(), sender)

    async def _handle(self, sender: str, request: RpcRequest) -> RpcReply:
        reply = RpcReply(request.number)
        try:
            if handler := self._handlers.get(request.name):
                reply.value = await handler(*request.arguments)
        except Exception:  # The caller must not wait for ever.
            logger.exception("%r, asked by router %s, failed", request.name, sender)
        self._bus.send(reply, sender)
        asyncio.get_running_loop().call_later(
            2 * HEARTBEAT_SECONDS * HEARTBEATS_TO_EXPIRE,
            self._handled.pop,
            (sender, request.number),
        )
        return reply

    def _take_reply(self, sender: str, reply: RpcReply) -> None:
        if pending := self._pending.get(reply.number):
            pending.settle(sender, reply.value)

    def _repeat(self) -> None:
        for pending in self._pending.values():
            for peer in pending.awaited:
                self._bus.send(pending.request, peer)

    def _give_up_on(self, peer: str) -> None:
        for pending in self._pending.values():
            pending.settle(peer)
