"""The registered workers, grouped by the model that they serve."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Self

from tokenway.backends.adapter import Description
from tokenway.backends.address import Address
from tokenway.backends.connect import Connection
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.config.tls import ClientTls
from tokenway.fleet.member import Member, worker_id
from tokenway.fleet.model_files import ModelFileCache, ModelFiles
from tokenway.fleet.models import NameHistory, settle_model
from tokenway.fleet.monitor import Monitor
from tokenway.fleet.name_warnings import NameWarnings
from tokenway_pipeline.base.errors import TokenwayError, WorkerError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.fleet import PLACEHOLDER_MODEL, Catalog, Pool, Role, Worker, can_serve
from tokenway_pipeline.fleet.health import Health
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.files import ModelFileError

logger = logging.getLogger(__name__)

EVERY_MODEL = ""


class Registry:
    def __init__(
        self, config: RouterConfig, tls: ClientTls, history: NameHistory | None = None
    ) -> None:
        self._config = config
        self._tls = tls
        self._history = history or NameHistory()
        self._files = ModelFileCache(config)
        self._name_warnings = NameWarnings(config)
        self._members: dict[Address, Member] = {}
        self._tasks: dict[Member, asyncio.Task[None]] = {}  # a monitor, or a removed one's drain
        self._known_pools: dict[str, Pool] = {}  # Running requests hold on to an emptied one.
        self._tokenized: set[str] = set()  # the pools for which `load_model` was called
        self._required_versions: Mapping[str, str] = {}
        self._publish()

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
        running = [*tasks.values(), *(member.confirming for member in tasks if member.confirming)]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await asyncio.gather(*(member.connection.close() for member in tasks))

    @property
    def pools(self) -> Mapping[str, Pool]:
        return self.catalog.pools

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    @property
    def removed(self) -> list[Member]:
        """Those that are still finishing their requests."""
        return [m for m in self._tasks if self._members.get(m.address) is not m]

    def is_ready(self) -> bool:
        """Failed requests do not count: only a request can restore the worker that they ejected,
        and an unready router gets none."""
        return any(
            can_serve(
                w
                for w in pool.workers
                if w.health.answers_probes or (w.load and w.health.is_sending)
            )
            for pool in self.pools.values()
        )

    def find(self, id_or_url: str) -> Member | None:
        try:
            return self._members.get(Address.parse(id_or_url))
        except ValueError:
            return next((member for member in self.members if member.id == id_or_url), None)

    def find_removed(self, id_or_url: str) -> list[Member]:
        return [member for member in self.removed if member.id == worker_id(id_or_url)]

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
        is_relayed_to = address.is_http and not self._config.tokenize_in_router
        if is_relayed_to and (self._config.tool_call_parser or self._config.reasoning_parser):
            logger.warning("%s parses its own output: give it the parser flags too", url)
        if is_relayed_to and self._config.stops_skip_reasoning:
            logger.warning("%s matches stop strings itself, in the reasoning too", url)
        connection = Connection(address, api_key, self._config, self._tls)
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

    def require_versions(self, versions: Mapping[str, str]) -> None:
        """By pool, or for `EVERY_MODEL`. A worker that reports another gets no request."""
        if versions != self._required_versions:
            self._required_versions = versions
            for name in self._known_pools:
                self._regroup(name)

    def watch_models_of(self, tenants: Iterable[Tenant]) -> None:
        """Warns of the names in their lists that no worker serves, now or later."""
        self._name_warnings.watch(tenants)
        self._publish()

    async def describe(self, member: Member, *, anew: bool = False) -> None:
        """Read its description again. Unless `anew`, it is taken to be the same process for
        as long as it names the same model."""
        known, worker, began = member.description, member.worker, perf_counter()
        description = await member.adapter.describe(None if anew else known)
        if not anew and (member.pool_name is None or _identity(description) != _identity(known)):
            anew, description = True, await member.adapter.describe(None)
        if anew:
            if member.pool_name not in (None, self._pool_name(member, description)):
                # At once, since the other model's files can be slow to come, or never come.
                left, member.pool_name = member.pool_name, None
                self._regroup(left)
            member.files = await self._files_for(member, description)
        member.adopt(description, dp_aware=self._config.dp_aware)
        if member.role_mismatch and description != known:
            logger.warning("%s", member.role_mismatch)
        member.size_caches(self._config.max_tree_size)
        if anew:  # It may have restarted.
            member.forget_prefixes()
        earlier_pool = member.pool_name
        if anew:
            member.pool_name = self._pool_name(member, description)
            self._history.note_worker(member.address, description, member.pool_name)
        if anew or description != known:
            for name in {earlier_pool, member.pool_name}:
                self._regroup(name)
        worker.health.described = max(worker.health.described, began)

    async def confirm(self, worker: Worker, since: float) -> None:
        """All the requests that wait for a worker share one call to it."""
        while worker.health.described < since:
            member = self.find(worker.url)
            if member is None or member.worker.health is not worker.health:
                return  # It was removed meanwhile.
            if member.confirming is None or member.confirming.done():
                member.confirming = asyncio.create_task(self.describe(member))
                # Those who waited for it may all have left when it fails.
                member.confirming.add_done_callback(lambda t: t.cancelled() or t.exception())
            try:
                await asyncio.shield(member.confirming)
            except WorkerError:
                raise
            except Exception as error:  # The next probe reports it in full.
                raise WorkerError(502, "the worker's description cannot be used") from error

    async def load_model(self, pool: Pool) -> Model:
        if pool.model and pool.name in self._tokenized:
            return pool.model
        self._tokenized.add(pool.name)  # at once, for a worker that joins meanwhile
        problem = None
        for member in self.members:
            known = member.description
            if member.pool_name == pool.name and known and known.profile.takes_samples:
                try:
                    files = await self._files.get(pool.name, known.tokenizer_path)
                except ModelFileError as error:
                    problem = error
                    continue
                if (now := member.description) and _identity(now) == _identity(known):
                    member.files = files
                    member.adopt(now, dp_aware=self._config.dp_aware)
        self._regroup(pool.name)
        if pool.model:
            return pool.model
        self._tokenized.discard(pool.name)
        if problem:
            cause = f"the tokenizer of {pool.name!r} cannot be loaded; give --tokenizer-path"
            raise TokenwayError(503, f"{cause}: {problem}", code="tokenizer_unavailable")
        cause = f"no worker of {pool.name!r} takes token ids; that takes SGLang, or vLLM over gRPC"
        raise TokenwayError(400, f"model: {cause}", param="model", code="unsupported_parameter")

    async def _files_for(self, member: Member, description: Description) -> ModelFiles | None:
        """None for a worker that is only relayed to."""
        path, can_do_both = description.tokenizer_path, description.profile.takes_samples
        name = self._pool_name(member, description)
        if not member.worker.relays or (can_do_both and self._config.tokenize_in_router):
            return await self._files.get(name, path, member.adapter)
        if can_do_both and name in self._tokenized:
            try:
                return await self._files.get(name, path)
            except ModelFileError as error:
                logger.warning("%s gets no token ids: %s", member.worker.url, error)
        return None

    def _pool_name(self, joining: Member, description: Description) -> str:
        """A worker that gives no name of its own joins those with its files, or the only pool."""
        if kept := self._history.pool_kept_by(joining.address, description):
            return kept
        name, path = description.model_name, description.model_path
        for member in self.members:
            if (other := member.description) and member.pool_name and member is not joining:
                same_files = path == other.model_path and path in (name, other.model_name)
                if name == other.model_name or (path and same_files):
                    return member.pool_name
        if not name and len(self.pools) == 1:
            return next(iter(self.pools))
        return name or PLACEHOLDER_MODEL

    def _regroup(self, name: str | None) -> None:
        if name is None:
            return
        members = [member for member in self.members if member.pool_name == name]
        pool = self._known_pools.setdefault(name, Pool(name))
        # A gRPC worker says more about the model, so its word comes first.
        ranked = sorted(members, key=lambda member: member.worker.relays)
        described = [(m.description, m.files) for m in ranked if m.description and m.files]
        pool.model = settle_model(name, described) if described else None
        required = self._required_versions
        pool.weight_version = required.get(name, required.get(EVERY_MODEL))
        for member in members:
            member.note_whether_behind(pool)
        pool.set_workers([target for member in members for target in member.targets])
        descriptions = [member.description for member in members if member.description]
        names = {n for d in descriptions for n in (d.model_name, *d.profile.model_names)}
        pool.aliases = frozenset(names - {name, ""})
        self._history.note_pool(pool)
        self._publish()

    def _publish(self) -> None:
        """The pools are replaced, never changed in place: another thread prepares long prompts."""
        pools = {name: pool for name, pool in self._known_pools.items() if pool.workers}
        history, strict = self._history, self._config.strict_model_names
        aliases = self._config.model_aliases
        self.catalog = Catalog(pools, history.models, history.variants, strict, aliases)
        answered = all(member.pool_name for member in self._members.values())
        self._name_warnings.review(self.catalog, all_have_answered=answered)

    async def _close_when_idle(self, member: Member) -> None:
        while member.local_load:
            await asyncio.sleep(0.2)
        await member.connection.close()
        del self._tasks[member]


def _identity(description: Description | None) -> object:
    return description and (
        description.model_name,
        description.model_path,
        description.tokenizer_path,
    )
