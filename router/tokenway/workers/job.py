"""One request to a worker, free of any wire format."""

from dataclasses import dataclass
from typing import Any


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


@dataclass(frozen=True, slots=True)
class Stopping:
    max_new_tokens: int | None
    min_new_tokens: int
    stop_token_ids: list[int]
    ignore_eos: bool


@dataclass(frozen=True, slots=True)
class LogprobsWanted:
    prompt_start: int | None
    """The prompt's tokens after this position are scored. None scores none of them."""
    top_count: int
    selected_ids: list[int]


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
