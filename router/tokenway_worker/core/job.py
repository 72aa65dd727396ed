"""One request to a worker, free of any wire format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

RowKind = Literal["routed_experts", "indexer_topk", "hidden_states"]
Ability = (
    RowKind | Literal["seed", "sampling_mask", "output_store", "images", "cache_keys", "priority"]
)
MaskMode = Literal["selected", "support"]
ConstraintKind = Literal["json_schema", "regex", "ebnf", "structural_tag"]

ROW_KINDS: tuple[RowKind, ...] = get_args(RowKind)


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    logit_bias: dict[int, float]
    seed: int | None


@dataclass(frozen=True, slots=True)
class Stopping:
    max_new_tokens: int | None
    min_new_tokens: int
    stop_token_ids: list[int]
    stop_strings: list[str]
    ignore_eos: bool


@dataclass(frozen=True, slots=True)
class LogprobsWanted:
    prompt_start: int | None
    """The prompt's tokens after this position are scored. None scores none of them."""
    top_count: int
    selected_ids: list[int]


@dataclass(frozen=True, slots=True)
class ExtrasWanted:
    """The outputs that RL trainers ask for."""

    row_starts: dict[RowKind, int]
    """The first position of each kind of row that is wanted."""
    sampling_mask: MaskMode | None
    via_store: bool


class Constraint(NamedTuple):
    kind: ConstraintKind
    text: str


class CacheNamespace(NamedTuple):
    """Requests share cached prefixes only if all of these are equal."""

    lora_path: str | None = None
    cache_salt: str | None = None
    extra_key: str | None = None


@dataclass(frozen=True, slots=True)
class Bootstrap:
    """Where the two legs of a pair meet."""

    host: str
    port: int
    room: int


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    prompt: list[int]
    sampling: Sampling
    stopping: Stopping
    logprobs: LogprobsWanted | None
    stream_interval: int | None
    bootstrap: Bootstrap | None
    custom_params: dict[str, Any]
    extras: ExtrasWanted
    constraint: Constraint | None
    dp_rank: int | None
    require_reasoning: bool = False
    namespace: CacheNamespace = field(default_factory=CacheNamespace)
    priority: int | None = None
    images: Sequence[str] = ()
    """URLs. `prompt` has a placeholder for each, which the engine expands."""
    unmodelled_fields: tuple[str, ...] = ()
    """Fields, such as a video, that would change a real model's output and no engine here has."""
