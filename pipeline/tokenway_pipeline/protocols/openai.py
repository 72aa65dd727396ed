"""OpenAI's chat and completions requests, with SGLang's additions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from tokenway_pipeline.protocols.common import (
    SHARED_ENGINE_FIELDS,
    Body,
    Count,
    Int,
    ModelFields,
    SamplingFields,
    Texts,
    TokenIdBatch,
    TokenIds,
    TopCount,
    TrainerFields,
)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max"]


class StreamOptions(Body):
    include_usage: bool = False

    ENGINE_FIELDS: ClassVar[Mapping[str, Any]] = {"continuous_usage_stats": False}
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset({"include_obfuscation"})


class OpenAIRequest(ModelFields, SamplingFields, TrainerFields):
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    seed: Int | None = None
    response_format: dict[str, Any] | None = None
    rid: str | None = None
    return_meta_info: bool = False
    return_token_ids: bool = False

    ENGINE_FIELDS: ClassVar[Mapping[str, Any]] = {
        **SHARED_ENGINE_FIELDS,
        "stop_regex": None,
        "return_cached_tokens_details": False,
        "return_spec_tokens_details": False,
    }
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
    )


class CompletionRequest(OpenAIRequest):
    prompt: str | TokenIds | Texts | TokenIdBatch
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Count | None = None

    ENGINE_FIELDS: ClassVar[Mapping[str, Any]] = {**OpenAIRequest.ENGINE_FIELDS, "suffix": None}


# These stay plain dicts, since that is what a chat template reads.
_OPEN = ConfigDict(strict=True, extra="allow")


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


class ChatRequest(OpenAIRequest, Conversation):
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    input_ids: TokenIds | None = None  # the prompt, in place of the rendered messages
    logprobs: bool = False
    top_logprobs: TopCount = 0

    ENGINE_FIELDS: ClassVar[Mapping[str, Any]] = {
        **OpenAIRequest.ENGINE_FIELDS,
        "stream_reasoning": True,
        "return_input_ids_in_sglext": False,
        "return_output_ids_in_sglext": False,
        "functions": None,
        "function_call": None,
        "modalities": ["text"],
        "audio": None,
        "web_search_options": None,
        "verbosity": "medium",
        "echo": False,
    }
