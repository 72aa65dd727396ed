"""The workers, as selection sees them. The router keeps them current."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Protocol

from tokenway_pipeline.fleet.backlog import Backlog, SpeedMeter
from tokenway_pipeline.fleet.block_index import BlockIndex
from tokenway_pipeline.fleet.cache import CacheModel
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.fleet.health import FailedRequests, Health
from tokenway_pipeline.model import Model
from tokenway_pipeline.ports.engine import Backend, SamplingDefaults
from tokenway_pipeline.ports.engine_http import RelayBackend

PLACEHOLDER_MODEL = "default"  # what SGLang's clients send when they do not care
_LOOKS_UP_LORAS = frozenset({Feature.LORA_PATH, Feature.SGLANG_OR_VLLM_HTTP})
# In a smaller pool, asking each worker's cache costs less than keeping an index of them all.
_FEWEST_WORKERS_TO_INDEX = 200


class Role(StrEnum):
    REGULAR = "regular"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True, slots=True)
class Profile:
    """What a worker said about itself when it was last asked."""

    features: frozenset[Feature] = frozenset()
    weight_version: str | None = None
    # The ids at which the engine stops by itself.
    eos_ids: frozenset[int] = frozenset()
    # Whether it surely has a tokenizer, and sends fewer messages when it is given stop strings.
    takes_stops: bool = False
    # What the engine's own HTTP server would use for the numbers that a request leaves out.
    sampling_defaults: SamplingDefaults = field(default_factory=dict)
    context_length: int | None = None
    max_prompt_length: int | None = None
    bootstrap_port: int | None = None
    dp_size: int = 1
    cache_tokens: int | None = None  # of each rank
    prefill_batch: int | None = None  # the tokens that it prefills in one step
    max_running: int | None = None  # the requests that each rank runs at once
    highest_priority_first: bool = False  # as SGLang does by default, and vLLM never
    embeds: bool = False  # whether it makes embeddings, and so generates nothing
    # What a request calls each LoRA adapter, by its name. None where LoRA is not turned on.
    loras: Mapping[str, str] | None = None
    pairing: str = (
        ""  # equal for two workers that can be a pair: their engine, protocol and connector
    )
    pairs_in_sequence: bool = False  # whether decode starts only when prefill has finished
    # The names that it takes as `model`, beside adapters'. Empty if it takes any.
    model_names: tuple[str, ...] = ()
    # Of a worker that relays: whether it takes samples too, and the router has its model's files.
    takes_samples: bool = False


@dataclass(slots=True, eq=False)
class Worker:
    """An engine process, or one data-parallel rank of it."""

    url: str
    host: str
    role: Role
    backend: Backend | RelayBackend
    relays: bool  # whether it takes the client's body. One that does not takes samples.
    health: Health
    dp_rank: int | None = None
    profile: Profile = field(default_factory=Profile)
    load: int = 0  # engine requests in flight from this process and its peers
    last_picked: int = 0  # the number of the selection that last chose it
    routed_tokens: int = field(default=0, init=False)  # in the prompts of those requests
    # The parts of those two that come from other processes and replicas.
    peer_load: int = field(default=0, init=False)
    peer_tokens: int = field(default=0, init=False)
    # The part of `load` that still waits in this process, and its prefill by level of priority.
    reserved: int = field(default=0, init=False)
    reserved_tokens: Counter[int] = field(default_factory=Counter, init=False)
    # What its last load report showed beyond all those requests.
    other_requests: int = field(default=0, init=False)
    other_tokens: int = field(default=0, init=False)
    # How much more memory than its prompt a running request took, by that report. The output
    # adds to it, and a shared prefix takes from it.
    tokens_beyond_prompt: float | None = field(default=None, init=False)
    # Of all the prompts that it has run, by its own report.
    prompt_tokens: int = field(default=0, init=False)
    cached_tokens: int = field(default=0, init=False)
    cache: CacheModel = field(default_factory=CacheModel, init=False)
    backlog: Backlog = field(default_factory=Backlog, init=False)

    @property
    def requests(self) -> int:
        return self.load + self.other_requests

    @property
    def kv_tokens(self) -> int:
        return self.routed_tokens + self.other_tokens

    @property
    def healthy(self) -> bool:
        return self.health.routable


class Lineup(list[Worker]):
    """Workers to choose among. It remembers what it is asked, so it is never changed, and is of no
    use once one of them has another profile, or has entered or left service."""

    @cached_property
    def in_service(self) -> "Lineup":
        return Lineup(worker for worker in self if worker.healthy)

    @cached_property
    def out_of_service(self) -> list[Worker]:
        return [worker for worker in self if not worker.healthy]

    @cached_property
    def by_pairing(self) -> "Mapping[str, Lineup]":
        groups: dict[str, Lineup] = {}
        for worker in self:
            groups.setdefault(worker.profile.pairing, Lineup()).append(worker)
        return groups

    @cached_property
    def _places(self) -> dict[CacheModel, int]:
        return {worker.cache: place for place, worker in enumerate(self)}

    def holding(self, block: int, index: BlockIndex | None) -> "Lineup":
        """Those whose caches hold it, in the same order."""
        if index is None:
            return Lineup([worker for worker in self if block in worker.cache.blocks])
        places = [self._places[cache] for cache in index.holders(block) if cache in self._places]
        return Lineup([self[place] for place in sorted(places)])


@dataclass(slots=True, eq=False)
class Pool:
    """The workers that serve one model."""

    name: str
    model: Model | None = None  # None where every worker tokenizes for itself
    # These are set by `set_workers`.
    workers: list[Worker] = field(default_factory=list, init=False)
    token_workers: list[Worker] = field(default_factory=list, init=False)
    relay_workers: list[Worker] = field(default_factory=list, init=False)
    token_only_workers: list[Worker] = field(default_factory=list, init=False)
    prompt_limits: list[int] = field(default_factory=list, init=False)  # each once, in order
    block_index: BlockIndex | None = field(default=None, init=False)
    # What selection has filtered out of the workers as they are now, by the kind of job.
    candidates: dict[Hashable, tuple[Lineup, Lineup]] = field(default_factory=dict, init=False)
    prefill_speed: SpeedMeter = field(default_factory=SpeedMeter)
    failed_requests: FailedRequests = field(default_factory=FailedRequests, init=False)
    aliases: frozenset[str] = frozenset()  # the other names that its workers give
    weight_version: str | None = None  # what a trainer has required of its workers

    def set_workers(self, workers: list[Worker]) -> None:
        """It must also be called when one of them has a new profile."""
        if self.block_index or len(workers) >= _FEWEST_WORKERS_TO_INDEX:
            self._index_caches(workers)
        self.workers = workers
        self.candidates.clear()
        for worker in workers:
            worker.health.on_change = self.candidates.clear
        limits = (worker.profile.max_prompt_length for worker in workers)
        self.prompt_limits = sorted(set(filter(None, limits)))
        self.token_workers = [w for w in workers if not w.relays or w.profile.takes_samples]
        self.token_only_workers = [worker for worker in workers if not worker.relays]
        self.relay_workers = [worker for worker in workers if worker.relays]

    def _index_caches(self, workers: list[Worker]) -> None:
        index = self.block_index = self.block_index or BlockIndex()
        for left in set(self.workers).difference(workers):
            if left.cache.index is index:  # Otherwise another pool has it by now.
                left.cache.move_to(None)
        for worker in workers:
            if worker.cache.index is not index:
                worker.cache.move_to(index)

    def clear_caches(self) -> None:
        """With a new index, since taking each block out of the old one could take seconds."""
        self.block_index = self.block_index and BlockIndex()
        for worker in self.workers:
            worker.cache.index = None
            worker.cache.clear()
            worker.cache.move_to(self.block_index)

    def sample_takers(self, *, over_http: bool) -> list[Worker]:
        """A worker that can do both is relayed to, unless its samples go `over_http`."""
        return self.token_workers if over_http else self.token_only_workers

    def has_rival(self, worker: Worker) -> bool:
        """Whether selection can ever have a choice between this worker and another."""
        decodes = worker.role is Role.DECODE
        return len(self.workers) > 1 and any(
            other is not worker and (other.role is Role.DECODE) == decodes for other in self.workers
        )

    def is_behind(self, worker: Worker) -> bool:
        """Whether it reports other weights than the required ones."""
        required = self.weight_version
        return required is not None and worker.profile.weight_version not in (required, None)

    def has_embedder(self) -> bool:
        return any(worker.profile.embeds for worker in self.workers)

    def lora_names(self) -> list[str]:
        return sorted({name for worker in self.workers for name in worker.profile.loras or ()})

    def workers_with(self, loras: Set[str]) -> list[Worker]:
        """Those that list these adapters. Where none does, those that refuse an unknown name
        themselves: they may have loaded it a moment ago, or reload it on demand."""
        listing = [w for w in self.workers if w.profile.loras and loras <= w.profile.loras.keys()]
        roles = {worker.role for worker in listing}
        return listing + [
            worker
            for worker in self.workers
            if worker.role not in roles and _LOOKS_UP_LORAS & worker.profile.features
        ]


@dataclass(frozen=True, slots=True)
class Catalog:
    """What a request's `model` can mean."""

    pools: Mapping[str, Pool]
    # Each name that was ever served, to its pool's. A variant is an adapter, or a further model
    # that a server lists: the rest of its pool cannot stand in for it.
    served_models: Mapping[str, str]
    served_variants: Mapping[str, str]
    strict_names: bool  # whether the only model refuses names that are not its own
    model_aliases: Mapping[str, str]  # the operator's own names, which outrank those served


class Fleet(Protocol):
    @property
    def pools(self) -> Mapping[str, Pool]:
        """By model name."""


class LiveFleet(Fleet, Protocol):
    """One whose workers can be asked."""

    @property
    def catalog(self) -> Catalog: ...

    async def confirm(self, worker: Worker, since: float) -> None:
        """Returns when the worker has said, after that time, what it serves. That can take it
        out of its pool. Raises `WorkerError`."""

    async def load_model(self, pool: Pool) -> Model:
        """From now on its HTTP workers take samples, where they can. Only the first call waits.

        Raises `TokenwayError` if none of its workers takes samples, or the tokenizer is missing.
        """


def split_by_role(workers: Iterable[Worker]) -> tuple[list[Worker], list[Worker]]:
    """The workers at which a job can start, and the decode workers. A pair is of one kind."""
    entries, regular = list(workers), Role.REGULAR
    paired = [worker for worker in entries if worker.role is not regular]
    if not paired:
        return entries, []
    decodes = [worker for worker in paired if worker.role is Role.DECODE]
    kinds, prefill = {worker.profile.pairing for worker in decodes}, Role.PREFILL
    starts = [
        w
        for w in entries
        if w.role is regular or (w.role is prefill and w.profile.pairing in kinds)
    ]
    return starts, decodes


def can_serve(
    workers: Iterable[Worker], features: Iterable[Feature] = (), *, healthy: bool = False
) -> bool:
    """Whether these hold a regular worker, or both halves of a pair, with all the features."""
    wanted = frozenset(features)
    able = [w for w in workers if wanted <= w.profile.features and (w.healthy or not healthy)]
    return bool(split_by_role(able)[0])
