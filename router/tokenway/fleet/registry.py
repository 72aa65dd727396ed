"""The registered workers, grouped by the model that they serve."""

import asyncio
import logging
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from tokenway.backends.sglang_grpc.adapter import SglangGrpcAdapter
from tokenway.backends.transports.endpoint import Endpoint
from tokenway.config import RouterConfig
from tokenway.fleet.address import Address
from tokenway.fleet.member import Member
from tokenway.fleet.model_files import ModelFileCache
from tokenway.fleet.models import settle_model
from tokenway.fleet.monitor import monitor
from tokenway.options import ConfigError
from tokenway_pipeline.fleet import Pool, Role, Worker
from tokenway_pipeline.selection.filters import can_serve

logger = logging.getLogger(__name__)


class Registry:
    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._files = ModelFileCache(config)
        self._members: dict[Address, Member] = {}
        self._monitors: dict[Member, asyncio.Task[None]] = {}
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
        for task in self._monitors.values():
            task.cancel()
        await asyncio.gather(*self._monitors.values(), return_exceptions=True)
        await asyncio.gather(*(member.adapter.close() for member in self.members))

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    def is_ready(self) -> bool:
        return any(
            can_serve(worker for worker in pool.workers if worker.healthy)
            for pool in self.pools.values()
        )

    def add(self, url: str, role: Role, bootstrap_port: int | None) -> Member:
        address = Address.parse(url)
        if known := self._members.get(address):
            if known.worker.role is not role:
                raise ValueError(f"{url} is already a {known.worker.role} worker")
            return known
        endpoint = Endpoint(address.host, address.port)
        adapter = SglangGrpcAdapter(endpoint, self._config.grpc_transport)
        worker = Worker(str(uuid.uuid4()), url, address.host, role, adapter)
        member = self._members[address] = Member(worker, adapter, bootstrap_port)
        self._monitors[member] = asyncio.create_task(monitor(member, self._admit))
        return member

    async def _admit(self, member: Member) -> None:
        """Read the worker's description anew, and put it in its model's pool."""
        description = await member.adapter.describe()
        files = await self._files.get(description.tokenizer_path)
        worker, name = member.worker, description.model_name
        if description.role not in (Role.REGULAR, worker.role):
            logger.warning("%s runs as %s, not as %s", worker.url, description.role, worker.role)
        port = member.given_bootstrap_port or description.profile.bootstrap_port
        worker.profile = replace(
            description.profile, bootstrap_port=port if worker.role is Role.PREFILL else None
        )
        member.description = description
        for pool in self.pools.values():
            pool.workers = [other for other in pool.workers if other is not worker]
        peers = [m.description for m in self.members if m.description and m is not member]
        model = settle_model([description, *(d for d in peers if d.model_name == name)], files)
        pool = self.pools.get(name) or Pool(model)
        pool.model = model
        pool.workers = [m.worker for m in self.members if m is member or m.worker in pool.workers]
        self.pools = {n: p for n, p in {**self.pools, name: pool}.items() if p.workers}
