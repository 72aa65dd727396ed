"""The link to other replicas, through Valkey or Redis. It also keeps the registered workers."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic
from typing import Any, Self

from valkey import exceptions
from valkey.asyncio.client import PubSub

from tokenway.options import ConfigError
from tokenway.sharing.ledger import Ledger
from tokenway.sharing.mesh import Hello, Mesh, Reconnected
from tokenway.sharing.store_url import client_for
from tokenway.sharing.stored_workers import reconcile

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
# A live store is never silent for so long, since it echoes this router's own beats.
_TIMEOUT_SECONDS = 5.0
_RETRY_SECONDS = 0.25
# A store can be emptied without a connection breaking.
_REVIEW_SECONDS = 5.0
_FAILURES = (exceptions.ValkeyError, OSError)
_REFUSALS = (exceptions.AuthenticationError, exceptions.ResponseError)


class Store:
    def __init__(self, url: str, namespace: str, mesh: Mesh, ledger: Ledger) -> None:
        self._client = client_for(url, _TIMEOUT_SECONDS)
        self._key = f"tokenway:v{_FORMAT_VERSION}:{namespace}:workers"
        # Channels, unlike keys, are common to all of a server's databases.
        database = self._client.connection_pool.connection_kwargs.get("db", 0)
        self._channel = f"tokenway:v{_FORMAT_VERSION}:{namespace}:messages:{database}"
        self._mesh = mesh
        self._ledger = ledger
        self._outgoing: list[bytes] = []
        self._has_work = asyncio.Event()
        self._next_review = 0.0
        self._lost_at: float | None = None
        self._is_closing = False
        # Whether other routers were listening, once the first attempt is over.
        self.had_company: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.is_connected = False
        ledger.at_worker_change.append(self._review_soon)

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._stay_connected())
        try:
            await self.had_company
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
        return not to.startswith(self._mesh.router)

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
        if not self.had_company.done():
            self.had_company.set_result(listeners > 1)
        if self._lost_at is not None:
            self._mesh.tell(Hello())
            self._mesh.proclaim(Reconnected(monotonic() - self._lost_at + _TIMEOUT_SECONDS))
            self._lost_at = None

    def _note_loss(self, error: Exception) -> None:
        self.is_connected, self._outgoing = False, []
        if not self.had_company.done():
            if isinstance(error, _REFUSALS):
                self.had_company.set_exception(ConfigError(f"--state-url: the store says: {error}"))
                return
            self.had_company.set_result(False)
        if self._lost_at is None:
            self._lost_at = monotonic()
            logger.warning("serving without the store of --state-url until it answers: %r", error)

    async def _read(self, subscription: PubSub) -> None:
        while True:
            message = await _next_message(subscription)
            if message["type"] != "message":
                raise ConnectionError("the subscription was broken")
            self._mesh.receive(message["data"], self)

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
        await reconcile(self._client, self._key, self._ledger)


async def _next_message(subscription: PubSub) -> dict[str, Any]:
    message: dict[str, Any] | None = await subscription.get_message(timeout=_TIMEOUT_SECONDS)
    if message is None:
        raise TimeoutError("the store is silent")
    return message
