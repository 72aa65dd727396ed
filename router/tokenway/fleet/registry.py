"""The registered workers, grouped by the model that they serve."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Self

from tokenway.backends.adapter import Description
from tokenway.backends.address import Address
from tokenway.backends.connect import Connection
from tokenway.config import RouterConfig
from tokenway.fleet.member import Member
from tokenway.fleet.model_files import ModelFileCache
from tokenway.fleet.models import settle_model
from tokenway.fleet.monitor import Monitor
from tokenway.options import ConfigError
from tokenway_pipeline.fleet import Pool, Role, Worker, can_serve
from tokenway_pipeline.health import Health

logger = logging.getLogger(__name__)


class Registry:
    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._files = ModelFileCache(config)
        self._members: dict[Address, Member] = {}
        self._tasks: dict[Member, asyncio.Task[None]] = {}  # a monitor, or a removed one's drain
        self._known_pools: dict[str, Pool] = {}  # Running requests hold on to an emptied one.
        # Replaced, never changed in place: long prompts are prepared on another thread.
        self.pools: Mapping[str, Pool] = {}

    async def __aenter__(self) -> Self:
        config = self._config
        given = [
            *(("--worker-urls", url, Role.REGULAR, None) for url in config.worker_urls),
            *(("--prefill", url, Role.PREFILL, port) for url, port in config.prefill_urls),
            *(("--decode", url, Role.DECODE, None) for url in config.decode_urls),
        ]
        await self._files.check_flags()
        for flag, url, role, port in given:
            try:
                self.add(url, role, port)
            except ValueError as error:
                await self.__aexit__()
                raise ConfigError(f"{flag}: {error}") from None
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = dict(self._tasks)
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        await asyncio.gather(*(member.connection.close() for member in tasks))

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    def is_ready(self) -> bool:
        return any(
            # Only a request can restore an ejected worker, and an unready router gets none.
            can_serve(w for w in pool.workers if w.healthy or w.health.may_take_trial())
            for pool in self.pools.values()
        )

    def find(self, id_or_url: str) -> Member | None:
        try:
            return self._members.get(Address.parse(id_or_url))
        except ValueError:
            return next((member for member in self.members if member.id == id_or_url), None)

    def add(
        self, url: str, role: Role, bootstrap_port: int | None, api_key: str | None = None
    ) -> Member:
        """It becomes routable once it has answered."""
        address = Address.parse(url)
        if known := self._members.get(address):
            if known.worker.role is not role:
                raise ValueError(f"{url} is already a {known.worker.role} worker")
            known.given_bootstrap_port = bootstrap_port or known.given_bootstrap_port
            return known
        if address.is_http and (self._config.tool_call_parser or self._config.reasoning_parser):
            logger.warning("%s parses its own output: give it the parser flags too", url)
        connection = Connection(address, api_key, self._config)
        health = Health(self._config.breaker_settings())
        worker = Worker(url, address.host, role, connection.backend, address.is_http, health)
        member = self._members[address] = Member(address, connection, worker, bootstrap_port)
        self._tasks[member] = asyncio.create_task(
            Monitor(member, self.describe, self._config).run()
        )
        return member

    def remove(self, member: Member) -> None:
        """It gets no more requests, and those that it has may finish."""
        if self._members.get(member.address) is member:
            del self._members[member.address]
            self._tasks[member].cancel()
            self._tasks[member] = asyncio.create_task(self._close_when_idle(member))
            self._regroup(member.pool_name)

    async def describe(self, member: Member, *, anew: bool = False) -> None:
        """Read its description again. Unless `anew`, it is taken to be the same process."""
        known, worker = member.description, member.worker
        description = await member.adapter.describe(None if anew else known)
        if anew and not worker.relays:
            member.files = await self._files.get(description.tokenizer_path, member.adapter)
        member.adopt(description, dp_aware=self._config.dp_aware)
        if member.role_mismatch and description != known:
            logger.warning("%s", member.role_mismatch)
        member.size_caches(self._config.max_tree_size)
        if anew:  # It may have restarted.
            member.forget_prefixes()
        # A weight update from disk renames an HTTP worker's model, and must not split its pool.
        earlier_pool = member.pool_name
        if anew and not (worker.relays and worker.health.answers_probes):
            member.pool_name = self._pool_name(member, description)
        if anew or description != known:
            for name in {earlier_pool, member.pool_name}:
                self._regroup(name)

    def _pool_name(self, joining: Member, description: Description) -> str:
        """A worker that gives no name of its own joins those with its files, or the only pool."""
        name, path = description.model_name, description.model_path
        for member in self.members:
            if (other := member.description) and member.pool_name and member is not joining:
                same_files = path == other.model_path and path in (name, other.model_name)
                if name == other.model_name or (path and same_files):
                    return member.pool_name
        if not name and len(self.pools) == 1:
            return next(iter(self.pools))
        return name or "default"

    def _regroup(self, name: str | None) -> None:
        if name is None:
            return
        members = [member for member in self.members if member.pool_name == name]
        pool = self._known_pools.setdefault(name, Pool(name))
        described = [(m.description, m.files) for m in members if m.description and m.files]
        pool.model = settle_model(name, described) if described else None
        pool.relays = any(member.worker.relays for member in members)
        pool.workers = [target for member in members for target in member.targets]
        self.pools = {name: pool for name, pool in self._known_pools.items() if pool.workers}

    async def _close_when_idle(self, member: Member) -> None:
        while member.own_load:
            await asyncio.sleep(0.2)
        await member.connection.close()
        del self._tasks[member]
