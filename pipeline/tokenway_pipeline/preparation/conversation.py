"""A conversation as chat templates read one. Every API that chats puts its turns in this form."""

from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypeVar

from pydantic import AliasChoices, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.field_rules import Rules, no_engine
from tokenway_pipeline.preparation.schemas import Body

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max"]
# These stay plain dicts, since that is what a chat template reads.
_OPEN = ConfigDict(strict=True, extra="allow")
_TEMPLATE_FIELDS = frozenset({"enable_thinking", "thinking", "reasoning", "verbosity", "documents"})
ChatT = TypeVar("ChatT", bound="Conversation")


@with_config(_OPEN)
class CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[str | dict[str, Any] | None]


@with_config(_OPEN)
class ToolCall(TypedDict):
    function: CalledFunction


@with_config(_OPEN)
class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: NotRequired[str | list[dict[str, Any]] | None]
    tool_calls: NotRequired[list[ToolCall] | None]
    reasoning_content: NotRequired[str | None]


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive"] | None = None
    effort: Effort | None = None

    ENGINE_FIELDS: ClassVar[Rules] = no_engine("budget_tokens")


class Reasoning(Body):
    enabled: bool | None = Field(default=None, validation_alias=AliasChoices("enabled", "enable"))
    effort: Effort | None = None

    ENGINE_FIELDS: ClassVar[Rules] = no_engine("max_tokens", exclude=False)


class Conversation(Body):
    """The fields from which a chat's prompt is made."""

    messages: list[Message] = Field(fail_fast=True)
    # Checked by hand: a model would reorder each tool's keys, and so change the prompt.
    tools: list[dict[str, Any]] = Field(default_factory=list, fail_fast=True)
    tool_choice: str | dict[str, Any] = "auto"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Effort | Annotated[float, Field(ge=0, le=1)] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: bool = False
    enable_thinking: bool | None = None
    thinking: Thinking | None = None
    reasoning: Reasoning | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    documents: list[dict[str, str]] | None = None


def with_template_fields(chat: ChatT, model: Model, audit: Audit) -> ChatT:
    """The chat with its top-level template variables among the others, which outrank them."""
    if chat.model_fields_set.isdisjoint(_TEMPLATE_FIELDS) or model.chat_template is None:
        return chat
    thinking, reasoning = chat.thinking or Thinking(), chat.reasoning or Reasoning()
    audit.review_extras(thinking, "thinking.")
    audit.review_extras(reasoning, "reasoning.")
    switches = ("enable_thinking", "thinking")
    # Each field, its value and the variables that take it. A later one outranks an earlier one.
    given: list[tuple[str, object, tuple[str, ...]]] = [
        ("reasoning", reasoning.enabled, switches),
        ("thinking", thinking.type and thinking.type != "disabled", switches),
        ("enable_thinking", chat.enable_thinking, switches),
        ("verbosity", chat.verbosity, ("verbosity",)),
        ("documents", chat.documents or None, ("documents",)),
    ]
    template = model.chat_template.for_tools if chat.tools else model.chat_template
    variables = {}
    for field, value, names in given:
        if value is None:
            continue
        if read := [name for name in names if name in template.variables]:
            variables.update(dict.fromkeys(read, value))
        elif value != "medium":
            audit.warn(field, "ignored, since the chat template does not read it")
    changes = {
        "chat_template_kwargs": variables | chat.chat_template_kwargs,
        "reasoning_effort": thinking.effort or reasoning.effort or chat.reasoning_effort,
    }
    return chat.model_copy(update=changes)
