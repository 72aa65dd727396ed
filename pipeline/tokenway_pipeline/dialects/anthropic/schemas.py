"""The requests of the Messages API, as the `anthropic` SDK's types have them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenway_pipeline.preparation.conversation import Effort
from tokenway_pipeline.preparation.field_rules import (
    Rule,
    Rules,
    both_engines,
    no_engine,
    sglang,
    vllm,
)
from tokenway_pipeline.preparation.schemas import (
    Body,
    CacheFields,
    Count,
    Reader,
    SamplingFields,
    StopStrings,
)

Json = dict[str, Any]
# Each block is checked on its own, so that an error can name its type.
Blocks = Annotated[list[Json], Field(fail_fast=True)]
_KEEPS_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}  # Claude Code's
_INERT = frozenset(
    {"cache_control", "metadata", "service_tier", "speed", "betas", "priority"}
    | {"billing_policy", "fallback_credit_token", "user_profile_id", "workspace_id"}
)


class Block(Body):
    # The engines cache every prefix, unasked.
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset({"cache_control"})

    type: str


class TextBlock(Block):
    text: str

    # The SDK's helper adds `parsed_output` to a reply, which clients then send back.
    INERT_FIELDS: ClassVar[frozenset[str]] = Block.INERT_FIELDS | {"citations", "parsed_output"}


class ImageBlock(Block):
    source: Json

    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset({"transformations"})


class _CitableBlock(Block):
    ENGINE_FIELDS: ClassVar[Rules] = no_engine(citations={"enabled": False})


class DocumentBlock(_CitableBlock):
    source: Json
    title: str = ""
    context: str = ""


class SearchResultBlock(_CitableBlock):
    source: str
    title: str
    content: Blocks


class ThinkingBlock(Block):
    thinking: str
    signature: str = ""


class ToolUseBlock(Block):
    id: str
    name: str
    input: Json

    ENGINE_FIELDS: ClassVar[Rules] = no_engine("toolset_name", caller={"type": "direct"})


class ToolResultBlock(Block):
    tool_use_id: str
    content: str | Blocks = ""
    is_error: bool = False
    status: Literal["completed", "failed"] | None = None

    ENGINE_FIELDS: ClassVar[Rules] = no_engine("toolset_name")


class ToolReferenceBlock(Block):
    tool_name: str


class TurnOutputConfig(Body):
    effort: Effort | None = None

    ENGINE_FIELDS: ClassVar[Rules] = no_engine("format", "task_budget")


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Blocks | None = None
    # These two are for system messages.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnOutputConfig | None = None


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = Field(default_factory=list)
    strict: bool | None = None
    defer_loading: bool = False

    ENGINE_FIELDS: ClassVar[Rules] = no_engine(allowed_callers=["direct"])
    INERT_FIELDS: ClassVar[frozenset[str]] = Block.INERT_FIELDS | {"eager_input_streaming"}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: Literal["enabled", "disabled", "adaptive"]
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    # The API demands a budget with `enabled`, and calls it a target. No engine is told of one.
    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset({"budget_tokens"})
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset({"block_binding"})


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None

    ENGINE_FIELDS: ClassVar[Rules] = no_engine("task_budget")


class ContextManagement(Body):
    edits: Blocks = Field(default_factory=list)


class CountTokensRequest(Body):
    """The fields from which a prompt is made."""

    model: str | None = None
    system: str | Blocks = ""
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    tools: Blocks = Field(default_factory=list)
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # where older SDKs put `output_config.format`
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    ENGINE_FIELDS: ClassVar[Rules] = {
        **vllm("chat_template_kwargs"),
        **no_engine("thread", "container", "mcp_servers", "compaction"),
        **no_engine(resumption={"type": "disabled"}),
        "context_management": Rule(None, _KEEPS_ALL, is_hint=True),
    }
    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"diagnostics", "inference_geo", "server_timeout_minutes", "fallbacks"}
        | {"mm_payload", "return_mm_kwargs"}
    )
    # Clients count with the body that they are about to send.
    INERT_FIELDS: ClassVar[frozenset[str]] = _INERT.union(
        SamplingFields.model_fields,
        CacheFields.model_fields,
        ("max_tokens", "stream", "stop_sequences"),
    )


class MessagesRequest(CountTokensRequest, SamplingFields, CacheFields):
    """With the engines' sampling parameters, which clients give in `extra_body`."""

    max_tokens: Count
    min_tokens: Count = 0
    stream: bool = False
    stop_sequences: StopStrings | None = None
    n: Literal[1] = 1

    ENGINE_FIELDS: ClassVar[Rules] = {
        **CountTokensRequest.ENGINE_FIELDS,
        **both_engines("cache_salt"),
        **sglang("bootstrap_host", "bootstrap_port", "bootstrap_room"),
        **sglang("routed_dp_rank", "disagg_prefill_dp_rank"),
        **vllm("kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
        **vllm(min_tokens=0, watermarking=False),
        **no_engine("stop", "stop_token_ids", "logit_bias", "lora_path", "seed", "output_format"),
        **no_engine("json_schema", "regex", "ebnf", "structural_tag", "extra_key"),
        **no_engine(min_p=0, frequency_penalty=0, presence_penalty=0, repetition_penalty=1, n=1),
        **no_engine(ignore_eos=False, no_stop_trim=False, skip_special_tokens=True),
    }
    INERT_FIELDS: ClassVar[frozenset[str]] = _INERT

    @classmethod
    def for_http_worker(cls, read: Reader) -> Json:
        return {}  # The body goes as it came.
