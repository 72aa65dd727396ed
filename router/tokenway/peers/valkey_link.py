"""The link to other replicas, through Valkey or Redis. It also keeps the registered workers.

docs/scaling.md gives the stored format.
"""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import Any, Self, cast
from urllib.parse import urlsplit

import msgspec
from valkey import exceptions
from valkey.asyncio import Valkey
from valkey.asyncio.client import PubSub

from tokenway.config.options import ConfigError
from tokenway.peers.bus import MessageBus
from tokenway.peers.messages import Hello, Reconnected, StateUpdate, WorkerEntry
from tokenway.peers.state import SharedState

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
# A live store is never silent for so long, since it echoes this router's own heartbeats.
_TIMEOUT_SECONDS = 5.0
_CONNECT_SECONDS = 2.0
_RETRY_SECONDS = 0.25
# A store can be emptied without a connection breaking.
_REVIEW_SECONDS = 5.0
_FAILURES = (exceptions.ValkeyError, OSError)
_REFUSALS = (exceptions.AuthenticationError, exceptions.ResponseError)


class ValkeyLink:
    def __init__(self, url: str, namespace: str, bus: MessageBus, state: SharedState) -> None:
        self._client = client_for(url)
        self._key = f"tokenway:v{_FORMAT_VERSION}:{namespace}:workers"
        # Channels, unlike keys, are common to all of a server's databases.
        database = self._client.connection_pool.connection_kwargs.get("db", 0)
        self._channel = f"tokenway:v{_FORMAT_VERSION}:{namespace}:messages:{database}"
        self._bus = bus
        self._state = state
        self._outgoing: list[bytes] = []
        self._has_work = asyncio.Event()
        self._next_review = 0.0
        self._lost_at: float | None = None
        self._is_closing = False
        # Whether other routers were listening, once the first attempt is over.
        self.found_peers: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.is_connected = False
        state.at_worker_change.append(self._review_soon)

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._stay_connected())
        try:
            await self.found_peers
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_closing = True
        self._has_work.set()
        await asyncio.wait([self._task], timeout=1 if self.is_connected else 0)
        self._task.cancel()
        await asyncio.wait([self._task])
        with suppress(*_FAILURES):
            await self._client.aclose()

    def reaches(self, to: str) -> bool:
        return not to.startswith(self._bus.router)

    def send(self, data: bytes) -> None:
        if self.is_connected:
            self._outgoing.append(data)
            self._has_work.set()

    async def _stay_connected(self) -> None:
        while not self._is_closing:
            try:
                async with self._client.pubsub() as subscription:
                    await self._connect(subscription)
                    async with asyncio.TaskGroup() as group:
                        reading = group.create_task(self._read(subscription))
                        await self._write()
                        reading.cancel()
            except* Exception as failures:  # Whatever the store does, the attempts must go on.
                self._note_loss(failures.exceptions[0])
                await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self, subscription: PubSub) -> None:
        await subscription.subscribe(self._channel)
        await _next_message(subscription)
        await self._review()
        [(_, listeners)] = await self._client.pubsub_numsub(self._channel)
        self.is_connected = True
        logger.info("sharing state through the store, with %d other routers", listeners - 1)
        if not self.found_peers.done():
            self.found_peers.set_result(listeners > 1)
        if self._lost_at is not None:
            self._bus.send(Hello())
            self._bus.broadcast(Reconnected(monotonic() - self._lost_at + _TIMEOUT_SECONDS))
            self._lost_at = None

    def _note_loss(self, error: Exception) -> None:
        self.is_connected, self._outgoing = False, []
        if not self.found_peers.done():
            if isinstance(error, _REFUSALS):
                self.found_peers.set_exception(ConfigError(f"--state-url: the store says: {error}"))
                return
            self.found_peers.set_result(False)
        if self._lost_at is None:
            self._lost_at = monotonic()
            logger.warning("serving without the store of --state-url until it answers: %r", error)

    async def _read(self, subscription: PubSub) -> None:
        while True:
            message = await _next_message(subscription)
            if message["type"] != "message":
                raise ConnectionError("the subscription was broken")
            self._bus.receive(message["data"], self)

    async def _write(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            if monotonic() >= self._next_review:
                await self._review()
            batch, self._outgoing = self._outgoing, []
            commands = self._client.pipeline(transaction=False)
            for data in batch:
                commands.publish(self._channel, data)
            await commands.execute()
            if self._is_closing and not self._has_work.is_set():
                return

    def _review_soon(self, *_: object) -> None:
        self._next_review = 0.0
        self._has_work.set()

    async def _review(self) -> None:
        self._next_review = monotonic() + _REVIEW_SECONDS
        await _reconcile(self._client, self._key, self._state)


async def _next_message(subscription: PubSub) -> dict[str, Any]:
    message: dict[str, Any] | None = await subscription.get_message(timeout=_TIMEOUT_SECONDS)
    if message is None:
        raise TimeoutError("the store is silent")
    return message


def client_for(url: str) -> Valkey:
    """No error quotes the URL, or the library's words about it, since it holds a password."""
    with suppress(ValueError, TypeError, exceptions.ValkeyError):
        parts = urlsplit(url := url.strip())
        # After a slash or a hash in the password, its beginning would pass for the host.
        is_whole = parts.hostname and "@" not in parts.path + parts.query + parts.fragment
        if is_whole or parts.scheme == "unix":
            client: Valkey = Valkey.from_url(
                url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_CONNECT_SECONDS
            )
            pool = client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # Checks the options; opens nothing.
            return client
    raise ConfigError(
        "--state-url is not like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB] (rediss, valkey, "
        "valkeys) or unix://PATH; percent-encode the password's special characters"
    )


async def _reconcile(client: Valkey, key: str, state: SharedState) -> None:
    """Takes what is newer there, and writes what is newer here.

    It needs no lock. Whoever overwrites a newer entry soon hears of it, and writes again.
    """
    texts = await cast(Awaitable[dict[bytes, bytes]], client.hgetall(key))
    stored = {name.decode(errors="replace"): _parse(text) for name, text in texts.items()}
    own, commands, newer = state.workers, client.pipeline(transaction=False), {}
    for address, entry in stored.items():
        if entry and entry.has_lapsed:
            commands.hdel(key, address)
        elif entry and (address not in own or entry.rank > own[address].rank):
            newer[address] = entry
    for address, entry in own.items():
        theirs = stored.get(address)
        if theirs is None or (entry.stamp, entry.removed) > (theirs.stamp, theirs.removed):
            keyless = msgspec.structs.replace(entry, api_key=None)
            commands.hset(key, address, msgspec.json.encode(keyless).decode())
    if newer:
        state.write(StateUpdate(newer))
    await commands.execute()


@lru_cache(maxsize=4096)  # So that a damaged entry is reported once.
def _parse(text: bytes) -> WorkerEntry | None:
    try:
        return msgspec.json.decode(text, type=WorkerEntry)
    except ValueError as error:
        logger.warning("a worker's entry in the store cannot be read: %s", error)
        return None
