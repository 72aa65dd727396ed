"""What preparation takes, and what it hands to the other stages."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from tokenway_pipeline.engine import LogprobOptions, Sampling
from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Pool


class Route(StrEnum):
    GENERATE = "/generate"
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"


@dataclass(frozen=True, slots=True)
class Request:
    route: Route
    body: bytes
    arrived: float  # on `time.perf_counter`


@dataclass(frozen=True, slots=True)
class Stops:
    """Where the router ends a sample's text, and what it leaves out of it."""

    strings: tuple[str, ...]
    token_ids: frozenset[int]
    keep_stop: bool
    skip_special_tokens: bool


@dataclass(frozen=True, slots=True)
class Sample:
    """One continuation of one prompt. It is placed, sent and decoded on its own."""

    id: str  # as the client knows it
    index: int
    prompt_index: int
    pool: Pool
    prompt_ids: list[int]
    prompt_text: str | None
    sampling: Sampling
    stops: Stops
    logprobs: LogprobOptions | None
    stream_interval: int | None
    # By the field that asks for it. A worker without one of these is never chosen.
    needs: Mapping[str, Feature]


@dataclass(frozen=True, slots=True)
class GenerateForm:
    as_array: bool
    incremental: bool
    text_in_logprobs: bool
    prompt_token_ids: bool


@dataclass(frozen=True, slots=True)
class OpenAIForm:
    id: str
    model: str
    include_usage: bool


@dataclass(frozen=True, slots=True)
class ChatForm(OpenAIForm):
    pass


@dataclass(frozen=True, slots=True)
class CompletionForm(OpenAIForm):
    echo: bool


# How the client wants its reply written.
Form = GenerateForm | ChatForm | CompletionForm


@dataclass(frozen=True, slots=True)
class Prepared:
    samples: list[Sample]
    stream: bool
    form: Form
    warnings: list[str]
