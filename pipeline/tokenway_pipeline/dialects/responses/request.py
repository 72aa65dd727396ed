"""The body of a request. Its items and tools stay plain JSON, which is read by hand."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.preparation.conversation import Effort
from tokenway_pipeline.preparation.field_rules import Rules, both_engines, no_engine, sglang, vllm
from tokenway_pipeline.preparation.schemas import (
    Body,
    CacheFields,
    Count,
    Int,
    ModelFields,
    SamplingFields,
    TopCount,
)

Json = dict[str, Any]

_UNSUPPORTED_ROUTES = {
    "v1/responses/compact": "compaction is not supported: shorten the input in the client",
    "v1/responses/input_tokens": "counting is not supported: a response's usage has the count",
    "v1/responses/[^/]+/cancel": "background responses are not supported: hang up to cancel",
    "v1/conversations(/.*)?": "conversations are not supported: give previous_response_id",
}


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"

    ENGINE_FIELDS: ClassVar[Rules] = no_engine(mode="standard")


class TextOptions(Body):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesRequest(ModelFields, SamplingFields, CacheFields):
    input: str | Annotated[list[Json], Field(fail_fast=True)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool = False
    tools: list[Json] = Field(default_factory=list, fail_fast=True)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: Count | None = None
    max_output_tokens: Count | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: list[str] = Field(default_factory=list, fail_fast=True)
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
    # The engines' additions.
    n: Annotated[int, Field(ge=1, le=1)] = 1
    seed: Int | None = None
    min_tokens: Count = 0
    chat_template_kwargs: Json = Field(default_factory=dict)
    enable_thinking: bool | None = None

    ENGINE_FIELDS: ClassVar[Rules] = {
        **both_engines("conversation", "context_management", "prompt", "moderation"),
        **both_engines("background_options", background=False),
        **vllm("previous_input_messages", "structured_outputs", "mm_processor_kwargs"),
        **vllm("kv_transfer_params", "vllm_xargs", include_stop_str_in_output=False),
        **vllm("ec_transfer_params", "media_io_kwargs", "thinking_token_budget"),
        **vllm(enable_response_messages=False, include_reasoning=True, watermarking=False),
        **sglang("bootstrap_host", "bootstrap_port", "bootstrap_room"),
        **sglang("routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank"),
        # Chat's, which would otherwise pass as unknown and leave a wrong reply.
        **no_engine("messages", "max_tokens", "max_completion_tokens", "response_format"),
        **no_engine("reasoning_effort"),
    }
    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"request_id", "prompt_cache_options", "prompt_cache_retention"}
        | {"session_id", "mm_payload", "return_mm_kwargs"}
        | {"access_programs", "image", "storage_routing"}
    )
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"client_metadata", "service_tier", "stream_options", "priority"}
    )


def refusal_of_route(path: str, headers: Mapping[str, str]) -> TokenwayError | None:
    """For the parts of the API that have no route here."""
    path, code = path.strip("/"), "unsupported_parameter"
    if path == "v1/responses" and headers.get("Upgrade", "").lower() == "websocket":
        return TokenwayError(426, "WebSocket is not supported: POST with stream: true", code=code)
    for pattern, cause in _UNSUPPORTED_ROUTES.items():
        if re.fullmatch(pattern, path):
            return TokenwayError(400, cause, code=code)
    return None


def objects(value: object, field: str) -> Iterator[tuple[str, Json]]:
    """Each member of a list, with its name."""
    if not isinstance(value, list):
        raise FieldError(field, "must be a list")
    for index, member in enumerate(value):
        if not isinstance(member, dict):
            raise FieldError(f"{field}[{index}]", "must be an object")
        yield f"{field}[{index}]", member


def text_at(holder: Json, key: str, field: str, default: str | None = None) -> str:
    """Without a default, it is required."""
    value = holder.get(key)
    if isinstance(value, str):
        return value
    if value is None and default is not None:
        return default
    raise FieldError(f"{field}.{key}", "is required" if value is None else "must be a string")
