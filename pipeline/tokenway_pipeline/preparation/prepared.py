"""What preparation takes, and what it hands to the other stages."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from msgspec import Raw

from tokenway_pipeline.engine import Extras, LogprobOptions, Sampling
from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats import ReasoningFormat, ReplyConstraint, Tool, ToolFormat
from tokenway_pipeline.records import Record

ROUTING_KEY_HEADER = "X-SMG-Routing-Key"


class Route(StrEnum):
    GENERATE = "/generate"
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    EMBEDDINGS = "/v1/embeddings"
    # These are relayed only where the router has no tokenizer.
    TOKENIZE = "/v1/tokenize"
    DETOKENIZE = "/v1/detokenize"
    # These are only relayed, to single HTTP workers.
    ENCODE = "/encode"
    CLASSIFY = "/v1/classify"
    RERANK = "/v1/rerank"
    SCORE = "/v1/score"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    COUNT_TOKENS = "/v1/messages/count_tokens"

    @property
    def generates(self) -> bool:
        """Whether the router knows the fields that make tokens on this route."""
        return self in _GENERATING


_GENERATING = frozenset({Route.GENERATE, Route.CHAT, Route.COMPLETIONS})


class Request(Record):
    route: Route
    body: bytes
    headers: Mapping[str, str]  # looked up without regard to case
    arrived: float  # on `time.perf_counter`
    log_id: str = ""  # names it in the log; a client can give it apart from `rid`


class Stops(Record):
    """Where the router ends a sample's text, and what it leaves out of it."""

    strings: tuple[str, ...]
    token_ids: frozenset[int]
    keep_stop: bool
    skip_special_tokens: bool
    # A special token that occurs in one of these is never skipped: a parser needs it.
    format_markers: tuple[str, ...] = ()


class Relay(Record):
    """A whole request for a worker that tokenizes it and writes the reply itself."""

    id: str  # as the client knows it
    id_is_unused: bool  # whether the engine can be given this very id
    part_ids: Sequence[str]  # where the client named each prompt of a batch
    pool: Pool
    route: Route
    body: bytes
    fields: Mapping[str, Raw]
    headers: Mapping[str, str]
    routing_key: str | None
    names_a_rank: bool  # the client's own choice stands
    is_batch: bool
    prompts: int
    count: int  # of samples
    outputs: frozenset[str]  # the keys that the reply must hold
    experts_start: int
    wants_prompt_logprobs: bool
    # Merging a stream's expert rows takes token counts, which the client did not ask to see.
    adds_usage_on_a_pair: bool
    needs: Mapping[str, Feature]
    loras: Sequence[str | None] = ()  # one adapter for all its prompts, or one for each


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
    # In a mixed fleet, the same request as an HTTP worker would take it.
    relay: Relay | None = None
    # For the rest of an output that another worker began: the weights that made the start.
    weight_version: str | None = None


Job = Sample | Relay


class MetaForm(Record):
    """How `meta_info` writes its logprobs and sampling masks."""

    text_in_logprobs: bool = False
    flat_input_top: bool = False
    flat_output_top: bool = False
    flat_top_as_base64: bool = False
    flat_masks: bool = False
    flat_masks_as_base64: bool = False


class GenerateForm(Record):
    as_array: bool
    incremental: bool
    prompt_token_ids: bool
    meta: MetaForm


class OpenAIForm(Record):
    id: str
    model: str
    include_usage: bool
    usage_in_each_event: bool
    token_ids: bool
    prompt_token_ids: bool
    meta: MetaForm | None  # None leaves `meta_info` out


class Parsing(Record):
    """How a chat's text is split into reasoning, content and tool calls."""

    reasoning: ReasoningFormat | None
    tool_format: ToolFormat | None
    tools: Sequence[Tool]
    prompt_tail: str
    constraint: ReplyConstraint | None
    earlier_calls: int  # some formats number their ids through the whole conversation
    always_has_content: bool  # trainers cannot take a null


class ChatForm(Record):
    common: OpenAIForm
    parsing: Parsing | None = None


class CompletionForm(Record):
    common: OpenAIForm
    echo: bool


class EmbeddingForm(Record):
    model: str
    as_base64: bool
    dimensions: int | None


# How the client wants its reply written.
Form = GenerateForm | ChatForm | CompletionForm | EmbeddingForm


class Prepared(Record):
    id: str
    jobs: Sequence[Job]
    stream: bool
    form: Form | None  # None where the worker writes the reply
    warnings: Sequence[str]

    def part_ids(self) -> Iterable[str]:
        for job in self.jobs:
            yield from job.part_ids if isinstance(job, Relay) else (job.id,)
