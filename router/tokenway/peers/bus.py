"""Carries messages between peers, and knows which of them are alive.

A peer is a process. The links form a tree: a process is linked to its parent, and a router's top
process to the store. Any message can be lost, so each user of the bus also repeats itself.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from msgspec import DecodeError, Raw, msgpack

from tokenway.peers.messages import Envelope, Gone, Heartbeat, Hello, Message, Welcome

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
# Counted in this peer's own heartbeats, so that a stall here does not make the others look dead.
HEARTBEATS_TO_EXPIRE = 5
# A silent replica may be frozen or dead. After this many heartbeats it is taken for dead.
_HEARTBEATS_TO_PRESUME_DEAD = 60


class Link(Protocol):
    def reaches(self, to: str) -> bool:
        """Whether a peer whose name begins like this can be on the other side."""

    def send(self, data: bytes) -> None: ...


M = TypeVar("M", bound=Message)


def new_router_name() -> str:
    """Its processes' names begin with it."""
    return secrets.token_hex(8) + "/"


class MessageBus:
    def __init__(self, router: str, process: str = "0") -> None:
        self.router = router
        self.name = f"{router}{process}/"
        self.links: list[Link] = []
        self.peers: dict[str, int] = {}  # the heartbeats since each was heard
        self.silent: dict[str, int] = {}  # the same for those that expired without saying Gone
        self.at_heartbeat: list[Callable[[], object]] = []
        self.at_departure: list[Callable[[str], object]] = []
        self._handlers: dict[str, tuple[msgpack.Decoder[Any], Callable[[str, Any], object]]] = {}
        self._welcomers = asyncio.Queue[str](1)
        self.on(Hello, lambda sender, _: self.send(Welcome(self.peers), sender))
        self.on(Welcome, self._be_welcomed)
        self.on(Gone, lambda _, gone: self._forget(gone.peer))

    def on(self, kind: type[M], handler: Callable[[str, M], object]) -> None:
        """The handler is given the sender's name too."""
        self._handlers[kind.KIND] = (msgpack.Decoder(kind), handler)

    def send(self, message: Message, to: str = "") -> None:
        if links := [link for link in self.links if link.reaches(to)]:
            body = Raw(msgpack.encode(message))
            data = msgpack.encode(Envelope(self.name, to, message.KIND, body))
            for link in links:
                link.send(data)

    def broadcast(self, message: Message) -> None:
        """Sends it to every peer, and to this one too."""
        self.send(message)
        if known := self._handlers.get(message.KIND):
            known[1](self.name, message)

    def receive(self, data: bytes, source: Link) -> None:
        try:
            envelope = msgpack.decode(data, type=Envelope)
            if not source.reaches(envelope.sender):  # The store echoes.
                return
            for link in self.links:
                if link is not source and link.reaches(envelope.to):
                    link.send(data)
            self.peers[envelope.sender] = 0
            self.silent.pop(envelope.sender, None)
            if self.name.startswith(envelope.to) and envelope.kind in self._handlers:
                decoder, handler = self._handlers[envelope.kind]
                handler(envelope.sender, decoder.decode(envelope.body))
        except DecodeError as error:
            logger.warning("a message from another router cannot be read: %s", error)

    async def join(self) -> str | None:
        """Learns who is there. Gives the name of the first to answer."""
        self.send(Hello())
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS * HEARTBEATS_TO_EXPIRE):
                return await self._welcomers.get()
        return None

    async def send_heartbeats(self) -> None:
        while True:
            self.send(Heartbeat())
            for peer in list(self.peers):
                self.peers[peer] += 1
                if self.peers[peer] > HEARTBEATS_TO_EXPIRE:
                    logger.warning("router %s has fallen silent", peer)
                    self._forget(peer)
                    self.silent[peer] = HEARTBEATS_TO_EXPIRE
            # The death of one of this router's own processes is always announced.
            self.silent = {
                peer: missed + 1
                for peer, missed in self.silent.items()
                if missed < _HEARTBEATS_TO_PRESUME_DEAD or peer.startswith(self.router)
            }
            for repeat in self.at_heartbeat:
                repeat()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _be_welcomed(self, sender: str, welcome: Welcome) -> None:
        if not self._welcomers.full():
            self._welcomers.put_nowait(sender)
        self.peers = welcome.peers | self.peers
        self.peers.pop(self.name, None)

    def _forget(self, peer: str) -> None:
        self.silent.pop(peer, None)
        if self.peers.pop(peer, None) is not None:
            for departed in self.at_departure:
                departed(peer)
