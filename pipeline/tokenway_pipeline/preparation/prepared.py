"""What preparation takes, and what it hands to the other stages."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import field

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.base.settings import RequestSettings
from tokenway_pipeline.base.tenants import DEFAULT_TENANT, Tenant
from tokenway_pipeline.base.trace_context import TraceContext
from tokenway_pipeline.fleet import LiveFleet, Pool, Worker
from tokenway_pipeline.fleet.cache import Cursor
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats import ReasoningFormat, ReplyConstraint, Tool, ToolFormat
from tokenway_pipeline.model.formats.opening import Opening
from tokenway_pipeline.ports.engine import CacheKeys, Extras, Image, LogprobOptions, Sampling
from tokenway_pipeline.preparation.bodies import Payload
from tokenway_pipeline.preparation.pools import find_pool, resolve_alias
from tokenway_pipeline.preparation.priority import rank_of
from tokenway_pipeline.traffic.queue import Claim
from tokenway_pipeline.traffic.usage import Demand, Usage

if TYPE_CHECKING:  # These come later, and import this module.
    from tokenway_pipeline.building import Call, Leg
    from tokenway_pipeline.dialects.dialect import Dialect
    from tokenway_pipeline.dispatch.attempt import Attempt, OpenLeg
    from tokenway_pipeline.processing.reply import Reply
    from tokenway_pipeline.processing.sink import Sink
    from tokenway_pipeline.processing.writers import ReplyWriter
    from tokenway_pipeline.selection.placement import Placement

_BYTES_PER_TOKEN = 4
# Reading a longer one would hold up other clients' tokens, for a request that may yet be shed.
_LONGEST_BODY_TO_RANK = 1 << 20


class Request(Record):
    dialect: "Dialect[Any]"
    body: bytes
    headers: Mapping[str, str]  # looked up without regard to case
    arrived: float  # on `time.perf_counter`
    log_id: str = ""  # names it in the log; a client can give it apart from `rid`
    settings: RequestSettings = RequestSettings()
    tenant: Tenant = DEFAULT_TENANT
    needs_tokens: bool = False  # It becomes samples or is refused, and is never relayed.
    recalled_bytes: int = 0  # how much of its prompt comes from the store
    alias: str | None = None  # one more id by which it can be aborted
    usage: Usage = field(default_factory=Usage)  # filled in as it is served

    @property
    def samples_over_http(self) -> bool:
        return self.needs_tokens or self.settings.tokenize_in_router

    def claim(self, fleet: LiveFleet) -> Claim:
        """For a wait before it is prepared."""
        rank = 0
        if len(self.body) <= _LONGEST_BODY_TO_RANK:
            with suppress(TokenwayError):  # Preparation will say what is wrong.
                payload = self.dialect.decode(self.body)
                if priority := payload.get("priority"):
                    name = payload.get("model") or min(self.tenant.models or [""])
                    name = resolve_alias(fleet.catalog, name) or name
                    rank = rank_of(priority, find_pool(fleet.catalog, name))
        return Claim(self.tenant, len(self.body) / _BYTES_PER_TOKEN, rank)

    def routing_key(self, payload: Payload) -> str | None:
        """What names the episode or conversation that this is a turn of."""
        for name in self.settings.routing_key_headers:
            if key := self.headers.get(name):
                break
        else:
            key = self.dialect.routing_key(payload)
        return f"{self.tenant.owner}/{key}" if key and self.settings.has_tenants else key


class Stops(Record):
    """Where the router ends a sample's text, and what it leaves out of it."""

    strings: tuple[str, ...]
    token_ids: frozenset[int]
    keep_stop: bool
    skip_special_tokens: bool
    # A special token that occurs in one of these is never skipped: a parser needs it.
    format_markers: tuple[str, ...] = ()
    # Where `strings` count only in the answer: how it is told from the reasoning.
    skipped_reasoning: tuple[ReasoningFormat, Opening] | None = None


class Parsing(Record):
    """How a chat's text is split into reasoning, content and tool calls."""

    reasoning: ReasoningFormat | None
    tool_format: ToolFormat | None
    tools: Sequence[Tool]
    prompt_tail: str
    constraint: ReplyConstraint | None
    earlier_calls: int  # some formats number their ids through the whole conversation
    only_these_tools: bool = False  # whether a call to another is the model's error


class Relay(Record):
    """A whole request for a worker that tokenizes it and writes the reply itself.

    `relay/` implements it. Each stage hands it its one question, and so imports nothing from there.
    """

    id: str  # as the client knows it
    id_is_unused: bool  # whether the engine can be given this very id
    part_ids: Sequence[str]  # where the client named each prompt of a batch
    pool: Pool
    routing_key: str | None
    needs: Mapping[str, Feature]
    loras: Sequence[str | None]  # one adapter for all its prompts, or one for each
    rank: int  # from its own priority. The lowest goes first within its tenant.
    prompt_index: ClassVar[int] = 0  # The prompts of its batch are counted as one.

    @abstractmethod
    def demand(self) -> Demand: ...

    @abstractmethod
    def takers(self, workers: list[Worker]) -> list[Worker]:
        """Those that can take it, if they have its adapters and features."""

    @abstractmethod
    def takers_key(self) -> Hashable:
        """All that `takers` reads of it, beside its adapters."""

    @abstractmethod
    def prefix(self) -> tuple[Cursor, bytes]:
        """Where its cache namespace starts, and the bytes by which its prompt is compared."""

    @abstractmethod
    def build(self, placement: "Placement", trace: TraceContext) -> "Call": ...

    @abstractmethod
    def start_leg(self, leg: "Leg", attempt: "Attempt") -> "OpenLeg": ...

    @abstractmethod
    def sink(self, reply: "Reply") -> "Sink": ...


class Sample(Record):
    """One continuation of one prompt. It is placed, sent and decoded on its own."""

    id: str  # as the client knows it
    index: int
    prompt_index: int
    pool: Pool
    model: Model
    routing_key: str | None
    prompt_ids: Sequence[int]
    prompt_text: str | None
    sampling: Sampling
    stops: Stops
    logprobs: LogprobOptions | None
    extras: Extras | None
    stream_interval: int | None
    # By the field that asks for it. A worker without one of these is never chosen.
    needs: Mapping[str, Feature]
    lora: str | None = None  # the adapter's name
    embeds: bool = False  # whether it asks for the prompt's vector in place of a continuation
    parsing: Parsing | None = None  # None where its output is all content
    over_http: bool = False  # whether an HTTP worker that takes samples may get it
    # In a mixed fleet, the same request as an HTTP worker would take it.
    relay: Relay | None = None
    # For the rest of an output that another worker began: the weights that made the start.
    weight_version: str | None = None
    images: Sequence[Image] = ()  # With any, the prompt is longer than `prompt_ids`.
    cache_keys: CacheKeys | None = None
    # Whether a retraction that it cannot go on from restarts it, rather than aborts it.
    hides_retraction: bool = False
    rank: int = 0  # as for a relay
    priority: int | None = None  # for an engine that takes one

    def demand(self) -> Demand:
        return Demand(len(self.prompt_ids), 1, 0 if self.embeds else self.sampling.max_new_tokens)

    def is_relayed_to(self, worker: Worker) -> bool:
        return worker.relays and not (self.over_http and worker.profile.takes_samples)

    @property
    def part_ids(self) -> Sequence[str]:
        return (self.id,)

    @property
    def loras(self) -> Sequence[str | None]:
        return (self.lora,) if self.lora else ()


Job = Sample | Relay


class Prepared(Record):
    id: str
    jobs: Sequence[Job]
    stream: bool
    writer: "ReplyWriter[Any] | None"  # None where a worker writes the reply, or it is `answer`
    warnings: Sequence[str]
    answer: bytes | None = None  # of a request that needs no worker
