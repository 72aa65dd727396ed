"""The workers that the config file lists, and how the registry follows that list."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tokenway.backends.address import Address
from tokenway.config.options import ConfigError
from tokenway.config.sources.rereading import ConfigFile
from tokenway.fleet.registry import Registry
from tokenway.peers.messages import microseconds
from tokenway.peers.registry_sync import RegistrySync
from tokenway_pipeline.fleet import Role

logger = logging.getLogger(__name__)

WORKER_FIELDS = {
    "worker_urls": Role.REGULAR,
    "prefill_urls": Role.PREFILL,
    "decode_urls": Role.DECODE,
}


@dataclass(frozen=True, slots=True)
class ListedWorker:
    role: Role
    bootstrap_port: int | None
    url: str = field(compare=False)  # as it was spelled
    since: int = field(compare=False)  # when it came onto the list, as the shared state counts


WorkerList = dict[str, ListedWorker]  # by address


def read_worker_list(file: ConfigFile, earlier: WorkerList, *, has_pairs: bool) -> WorkerList:
    listed: WorkerList = {}
    for origin, worker in _entries(file):
        try:
            address = str(Address.parse(worker.url))
        except ValueError as error:
            raise ConfigError(f"{origin}: {error}") from None
        if has_pairs == (worker.role is Role.REGULAR):
            cause = f"the router runs {'with' if has_pairs else 'without'} --pd-disaggregation"
            raise ConfigError(f"{origin}: {cause}, and changing that needs a restart")
        known = earlier[address] if earlier.get(address) == worker else worker
        if (role := listed.setdefault(address, known).role) is not worker.role:
            raise ConfigError(f"{origin}: {worker.url} is already a {role} worker")
    return listed


def _entries(file: ConfigFile) -> Iterator[tuple[str, ListedWorker]]:
    for name, role in WORKER_FIELDS.items():
        if name in file.written and name not in file.overridden:
            for entry in getattr(file.values, name):
                url, port = entry if role is Role.PREFILL else (entry, None)
                yield file.written[name].origin, ListedWorker(role, port, url, microseconds())


class ListFollower:
    """Each process has one, and tells no peer: replicas have files of their own."""

    def __init__(
        self, registry: Registry, sync: RegistrySync, first: WorkerList, startup_timeout: float
    ) -> None:
        """The registry began with `first`."""
        self._registry = registry
        self._sync = sync
        self._startup_timeout = startup_timeout
        self._listed = first
        self._added = dict(first)  # the members that are there because of the list
        self._dropping: asyncio.Task[None] | None = None

    def follow(self, listed: WorkerList) -> None:
        """The new workers come first, so that the fleet is never empty in between."""
        if new := self._add_new(listed):
            self.close()
            self._dropping = asyncio.create_task(self._drop_when_routable(new))
        elif not self._dropping or self._dropping.done():
            self._drop_unlisted()

    def catch_up(self, listed: WorkerList) -> None:
        """For a process that starts after the list has changed, and has no requests yet."""
        self._add_new(listed)
        self._drop_unlisted()

    def close(self) -> None:
        if self._dropping:
            self._dropping.cancel()

    def _add_new(self, listed: WorkerList) -> list[str]:
        earlier, self._listed, new = self._listed, listed, []
        for address, worker in listed.items():
            if address in earlier and earlier[address].since == worker.since:
                continue
            if self._added.get(address, worker) != worker:
                self._drop(address)
            if self._registry.find(address) or self._sync.was_removed(address, since=worker.since):
                continue
            self._registry.add(worker.url, worker.role, worker.bootstrap_port)
            self._added[address] = worker
            new.append(address)
        return new

    async def _drop_when_routable(self, new: Sequence[str]) -> None:
        seconds = self._startup_timeout
        await asyncio.gather(*(self._sync.becomes_routable(address, seconds) for address in new))
        self._drop_unlisted()

    def _drop_unlisted(self) -> None:
        for address in self._added.keys() - self._listed.keys():
            self._drop(address)

    def _drop(self, address: str) -> None:
        del self._added[address]
        if self._sync.is_registered(address):
            logger.info("%s stays as it is, since it was registered through the API too", address)
        elif member := self._registry.find(address):
            self._registry.remove(member)
