"""OpenAI's chat and completions requests, with SGLang's additions."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from tokenway_pipeline.protocols.common import (
    SHARED_ENGINE_FIELDS,
    Body,
    Count,
    Int,
    SamplingFields,
    Texts,
    TokenIdBatch,
    TokenIds,
    TopCount,
    TrainerFields,
)


class StreamOptions(Body):
    include_usage: bool = False

    ENGINE_FIELDS: ClassVar[Mapping[str, Any]] = {"continuous_usage_stats": False}
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset({"include_obfuscation"})


class OpenAIRequest(SamplingFields, TrainerFields):
    model: str | None = None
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


@with_config(ConfigDict(strict=True, extra="allow"))
class Message(TypedDict):
    """A plain dict, since that is what a chat template reads."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: NotRequired[str | list[dict[str, Any]] | None]


class ChatRequest(OpenAIRequest):
    messages: list[Message] = Field(fail_fast=True)
    input_ids: TokenIds | None = None  # the prompt, in place of the rendered messages
    logprobs: bool = False
    top_logprobs: TopCount = 0

    ENGINE_FIELDS: ClassVar[Mapping[str, Any]] = {
        **OpenAIRequest.ENGINE_FIELDS,
        "tools": None,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "chat_template_kwargs": None,
        "reasoning_effort": None,
        "continue_final_message": False,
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
