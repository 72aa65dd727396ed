"""A registered worker."""

import asyncio
import uuid
from dataclasses import dataclass, field, replace

from tokenway.backends.adapter import Adapter, Description
from tokenway.backends.address import Address
from tokenway.backends.connect import Connection
from tokenway.fleet.model_files import ModelFiles
from tokenway.fleet.models import settle_sampling_defaults
from tokenway_pipeline.fleet import Pool, Role, Worker
from tokenway_pipeline.fleet.cache import DEFAULT_CAPACITY
from tokenway_pipeline.fleet.features import SINGLE_WORKER_FEATURES


def worker_id(id_or_url: str) -> str:
    """Made from the address, so that every process and replica gives a worker the same one."""
    try:
        return str(uuid.uuid5(uuid.NAMESPACE_URL, str(Address.parse(id_or_url))))
    except ValueError:
        return id_or_url


@dataclass(slots=True, eq=False)
class Member:
    """The router's side of an engine process. The pipeline sees only `targets`."""

    address: Address
    connection: Connection
    worker: Worker
    given_bootstrap_port: int | None
    # What selection chooses among: `worker` itself, or with --dp-aware each of its ranks.
    targets: list[Worker] = field(default_factory=list)
    description: Description | None = None
    files: ModelFiles | None = None
    pool_name: str | None = None
    confirming: asyncio.Task[None] | None = None  # a description that requests wait for
    unreachable: bool = False  # whether its last probe found nobody that it could ever use
    problem: str | None = "not reached yet"  # why the probes do not let it in
    awaited_version: str | None = None  # the required one, while it reports another

    @property
    def adapter(self) -> Adapter:
        return self.connection.adapter

    @property
    def id(self) -> str:
        return worker_id(str(self.address))

    @property
    def http_address(self) -> Address | None:
        """Where SGLang's own HTTP API serves its engine, if anywhere."""
        address, description = self.address, self.description
        if address.is_http:
            return None if self.connection.protocol == "openai-http" else address
        if description is None or description.http_port is None:
            return None
        return Address("https" if address.uses_tls else "http", address.host, description.http_port)

    @property
    def load(self) -> int:
        return sum(target.load for target in self.targets)

    @property
    def local_load(self) -> int:
        """The requests of this process alone. `load` counts those of its peers too."""
        return sum(target.load - target.peer_load for target in self.targets)

    @property
    def role_mismatch(self) -> str | None:
        """Only warned of, since some engines also serve outside their role."""
        if self.description and self.description.role not in (Role.REGULAR, self.worker.role):
            return f"{self.worker.url} runs as {self.description.role}, not as {self.worker.role}"
        return None

    def note_whether_behind(self, pool: Pool) -> None:
        was_behind = self.awaited_version is not None
        self.awaited_version = pool.weight_version if pool.is_behind(self.worker) else None
        if self.awaited_version is not None and not was_behind:
            self.worker.health.suspected.set()  # Its probes now come sooner.

    def forget_prefixes(self) -> None:
        for target in self.targets:
            target.cache.clear()

    def size_caches(self, most_tokens: int) -> None:
        profile = self.worker.profile
        tokens = (profile.cache_tokens or DEFAULT_CAPACITY) * profile.dp_size // len(self.targets)
        for target in self.targets:
            target.cache.capacity = min(tokens, most_tokens)

    def adopt(self, description: Description, *, dp_aware: bool) -> None:
        worker, profile = self.worker, description.profile
        if profile.weight_version != worker.profile.weight_version:
            self.forget_prefixes()
        port = self.given_bootstrap_port or profile.bootstrap_port
        profile = replace(profile, bootstrap_port=port if worker.role is Role.PREFILL else None)
        profile = replace(profile, embeds=not description.is_generation)
        if self.files:
            defaults = settle_sampling_defaults(description, self.files)
            profile = replace(profile, sampling_defaults=defaults)
        if profile.takes_samples:  # Over HTTP the engine does not tell where it stops.
            eos_ids = frozenset(self.files.tokenizer.eos_ids if self.files else ())
            profile = replace(profile, takes_samples=self.files is not None, eos_ids=eos_ids)
        if worker.role is not Role.REGULAR:
            profile = replace(profile, features=profile.features - SINGLE_WORKER_FEATURES)
        ranks = profile.dp_size if dp_aware else 1
        if len(self.targets) != ranks:
            each_rank = [replace(worker, dp_rank=rank, load=0) for rank in range(ranks)]
            self.targets = each_rank if ranks > 1 else [worker]
        for target in (worker, *self.targets):
            target.profile, target.backend = profile, self.connection.backend
        self.description = description
