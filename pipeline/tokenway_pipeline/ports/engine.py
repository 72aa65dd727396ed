"""What goes to an engine and what comes back, in a form that belongs to no engine."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, Protocol

from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.records import Record, replace
from tokenway_pipeline.base.trace_context import TraceContext

ConstraintKind = Literal["json_schema", "regex", "ebnf", "structural_tag"]
# The logprobs of some candidates at one position, and those candidates' ids.
Row = tuple[list[float], list[int]]


class Constraint(Record):
    kind: ConstraintKind
    text: str


class RequestKind(StrEnum):
    """An engine's own server has a set of sampling defaults for each."""

    CHAT = "chat"
    COMPLETION = "completion"
    NATIVE = "native"  # the engine's own API, which takes ids


# By the names of `Sampling`'s numbers.
SamplingDefaults = Mapping[RequestKind, Mapping[str, float]]


class Sampling(Record):
    """A number that the client left out is neutral until a worker's defaults are applied."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int | None = None  # None runs to the end of the context
    min_new_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    logit_bias: Mapping[str, float] = {}
    constraint: Constraint | None = None
    custom_params: Mapping[str, Any] | None = None
    require_reasoning: bool = False
    seed: int | None = None
    from_client: Set[str] = frozenset()  # the names of the numbers that the client set
    kind: RequestKind | None = None  # None takes no defaults

    def with_defaults(self, defaults: SamplingDefaults) -> "Sampling":
        if self.kind is None or not (numbers := defaults.get(self.kind)):
            return self
        return replace(self, **{n: numbers[n] for n in numbers if n not in self.from_client})


class LogprobOptions(Record):
    prompt_start: int | None = None  # None asks for no prompt logprobs
    top: int = 0
    token_ids: Sequence[int] = ()


class Extras(Record):
    """What a trainer asks for beyond tokens and logprobs."""

    routed_experts_start: int | None
    indexer_topk: bool
    hidden_states: Literal["all", "last"] | None
    sampling_mask: Literal["selected", "support"] | None
    via_store: bool

    @property
    def has_rows(self) -> bool:
        """Rows come only with the engine's last message."""
        return bool(
            self.routed_experts_start is not None or self.indexer_topk or self.hidden_states
        )


class Bootstrap(Record):
    """Where the decode leg of a pair finds the prefill leg's KV cache."""

    host: str
    port: int
    room: int


class Image(Record):
    """The worker reads it, and expands its placeholder among the prompt's ids into many tokens."""

    url: bytes
    position: int  # of the placeholder
    digest: int  # of the URL, in as many bits as an id has


class CacheKeys(Record):
    """Requests share cached prefixes only if both are equal."""

    cache_salt: str = ""
    extra_key: str = ""


class EngineRequest(Record):
    id: str
    prompt_ids: Sequence[int]
    sampling: Sampling
    logprobs: LogprobOptions | None
    extras: Extras | None
    stop_strings: tuple[str, ...]  # only where the engine is to stop by itself
    stream_interval: int | None  # None leaves the engine's own
    bootstrap: Bootstrap | None
    dp_rank: int | None
    lora: str | None = None  # the adapter, as this worker's requests name it
    embeds: bool = False  # whether it asks for the prompt's vector, and not for tokens
    trace: TraceContext = ()  # goes as the call's metadata
    handoff: str | None = None  # for a leg that follows another: that one's `Finish.handoff`
    images: Sequence[Image] = ()
    cache_keys: CacheKeys | None = None
    priority: int | None = None  # only for a worker that schedules by it


@dataclass(slots=True)
class Logprobs:
    """Parallel columns, one entry for each position. A prompt's first value is None.

    A long prompt's values and rows are lazy, so read them in slices.
    """

    values: Sequence[float | None]
    ids: list[int]
    top: Sequence[Row] = field(default_factory=list)
    selected: list[Row] = field(default_factory=list)  # for `LogprobOptions.token_ids`
    masks: list[Row] = field(default_factory=list)  # for `Extras.sampling_mask`

    def first(self, count: int) -> "Logprobs":
        rows = (self.top[:count], self.selected[:count], self.masks[:count])
        return Logprobs(self.values[:count], self.ids[:count], *rows)


class Rows(Record):
    """A tensor with a row for each position from `start` on, in 4-byte numbers."""

    start: int
    shape: Sequence[int]
    data: bytes
    # Where only the other leg's rows can tell the shape and the start: the position after the last.
    end: int | None = None


class VersionSpan(Record):
    """The output's tokens from `start` up to `end` were sampled by these weights."""

    version: str
    start: int
    end: int


class Finish(Record):
    reason: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    # The engine's own count, where it gave one: a check on the tokens that arrived.
    completion_tokens: int | None = None
    # By their names in `meta_info`.
    rows: Mapping[str, Rows] | None = None
    store_ref: Mapping[str, Any] | None = None
    embedding: Sequence[float] | None = None
    handoff: str = ""  # where prefill left its KV cache, in the engine's own terms
    # The engine's own labels, where it gave them. They outrank what `on_prompt` has said.
    weight_versions: Sequence[VersionSpan] = ()


class UnreadTokens(Protocol):
    """Tokens that are still in the worker's messages."""

    count: int

    def take(self) -> tuple[list[int], Logprobs | None]:
        """Reads them all, and leaves none."""


class EngineListener(Protocol):
    """Receives one engine request's output. Exactly one of `on_finish` and `on_error` is last."""

    def on_prompt(
        self, cached_tokens: int, logprobs: Logprobs | None, weight_version: str | None
    ) -> None:
        """News about the prompt. It can come more than once, and after tokens.

        A `weight_version` labels the tokens that follow.
        """

    def on_prompt_length(self, tokens: int) -> None:
        """Only for a request with images: its length once they are expanded. 0 tells nothing."""

    def on_tokens(self, ids: list[int], logprobs: Logprobs | None) -> None: ...

    def can_wait_for(self, unread: UnreadTokens) -> bool:
        """More tokens have come. If True they join `unread`, since reading many at once costs less.

        They reach `on_tokens` before any later news. After a cancel, the listener takes them.
        """

    def on_rows_arriving(self) -> None:
        """A piece of the finish's rows has come, so the worker is not silent."""

    def on_finish(self, finish: Finish) -> None: ...

    def on_error(self, error: WorkerError) -> None: ...


class EngineCall(Protocol):
    """A request that is running on an engine."""

    def cancel(self) -> None:
        """Stop the work and hear nothing more."""

    def abort(self) -> None:
        """Stop the work, and go on listening. It repeats itself until the request ends."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Backend(Protocol):
    """Speaks one engine protocol to one worker."""

    def generate(self, request: EngineRequest, listener: EngineListener) -> EngineCall:
        """Start the request. The listener is never called before this returns."""
