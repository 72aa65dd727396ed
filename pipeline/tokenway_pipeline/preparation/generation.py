"""What a request asks of a model, in a form that belongs to no API.

A dialect reads its body into a `Generation`. The names of the client's fields come along, so
that a refusal can give them.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Protocol, cast

from tokenway_pipeline.base.errors import CONTEXT_EXCEEDED, FieldError
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.model import Model
from tokenway_pipeline.ports.engine import Constraint, LogprobOptions, RequestKind
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.pools import Target
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.preparation.prompts import Prompt, PromptInput, check_sample_count, is_batch
from tokenway_pipeline.preparation.schemas import CacheFields, SamplingFields, TrainerFields
from tokenway_pipeline.preparation.tools import Offer


class Task(Enum):
    """What the router itself can do with an API's requests."""

    GENERATE = auto()
    EMBED = auto()
    ANSWER = auto()  # from the model's files, with no worker
    RELAY_ONLY = auto()


class Length(Record):
    """The bounds on the output, with the names that this API gives them."""

    most: int | None
    most_field: str
    least: int
    least_field: str
    most_is_default: bool
    # Whether a `most` that the context has no room for means: until the context is full.
    yields_to_context: bool = False

    def check(self, prompt_length: int, model: Model) -> None:
        room = model.context_length - prompt_length
        if self.most is not None and self.most > room and not self.most_is_default:
            raise FieldError(
                self.most_field,
                # LiteLLM knows an overflow by these words.
                f"this model's maximum context length is {model.context_length} tokens, which "
                f"{self.most} tokens after a prompt of {prompt_length} exceed",
                code=CONTEXT_EXCEEDED,
            )
        most = room if self.most is None else min(room, self.most)
        if self.least > most:
            raise FieldError(self.least_field, f"is above the {most} tokens that may be generated")


class RawPrompt(Record):
    """Text, or ids, that no template touches."""

    given: str | Sequence[int]
    field: str
    add_special_tokens: bool = True


class ChatPrompt(Record):
    conversation: Conversation
    field: str = "messages"
    rendered: RawPrompt | None = None  # the client's own ids, in place of the template's text
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    # By a tool's name, a regular expression for its arguments. It holds where workers can take it.
    argument_patterns: Mapping[str, str] | None = None


class SampleOptions(Record):
    """How the `sampling.n` samples of one prompt are made."""

    sampling: SamplingFields
    length: Length
    constraints: dict[str, Constraint]  # by the field that sets each
    logprobs: LogprobOptions | None = None
    ignores_logprobs: bool = False  # whether they are only checked, since their switch is off
    field_prefix: str = ""  # where the body keeps `sampling`
    seed: int | None = None
    seed_is_optional: bool = False  # whether a worker without seeds may serve, with a warning
    keep_stop: bool = False
    stops_skip_reasoning: bool = False  # whatever the router's setting; only a chat has any
    require_reasoning: bool = False
    stream_interval: int | None = None


class SessionTurn(Protocol):
    """What an RL session does to the one chat of a request."""

    def prompt(self, chat: Conversation, offer: Offer, target: Target, audit: Audit) -> Prompt:
        """In place of the rendered chat."""

    def complete(self, sample: Sample) -> Sample:
        """Adds what the session needs of the worker."""


class Generation(Record):
    id: str  # of the reply
    prompts: Sequence[RawPrompt | ChatPrompt]
    options: Sequence[SampleOptions]  # for each prompt
    stream: bool
    kind: RequestKind | None  # whose sampling defaults apply
    trainer_fields: TrainerFields | None = None
    sample_ids: Sequence[str] | None = None  # where they are not all `id`
    cache_fields: CacheFields | None = None
    # For an API that is not chat's: puts its own names for chat's fields in a refusal or a warning.
    rename: Callable[[str], str] | None = None
    session: SessionTurn | None = None


def raw_prompts(
    given: PromptInput, field: str, *, add_special_tokens: bool = True
) -> list[RawPrompt]:
    """One prompt, or each of a batch."""
    if not is_batch(given):
        return [RawPrompt(cast("str | list[int]", given), field, add_special_tokens)]
    check_sample_count(len(given), field)
    return [
        RawPrompt(one, f"{field}[{index}]", add_special_tokens)
        for index, one in enumerate(cast("list[str | list[int]]", given))
    ]
