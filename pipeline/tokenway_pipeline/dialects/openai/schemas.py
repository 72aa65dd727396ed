"""OpenAI's chat and completions requests, with SGLang's and vLLM's additions."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.field_rules import (
    SGLANG_FIELDS,
    VLLM_SAMPLING,
    Rule,
    Rules,
    both_engines,
    no_engine,
    rewritten,
    sglang,
    vllm,
)
from tokenway_pipeline.preparation.schemas import (
    TRAINER_FIELDS,
    Body,
    CacheFields,
    Count,
    Int,
    ModelFields,
    Reader,
    SamplingFields,
    Texts,
    TokenIdBatch,
    TokenIds,
    TopCount,
    TrainerFields,
)

Choices = Annotated[Texts, Field(min_length=1)]
# The keys of `structured_outputs`, by the names that they had in older releases of vLLM.
GUIDED_FIELDS = {f"guided_{key}": key for key in ("json", "regex", "choice", "grammar")}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    ENGINE_FIELDS: ClassVar[Rules] = {
        **both_engines(continuous_usage_stats=False),
        **sglang(include_internal_content=False),
    }
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset({"include_obfuscation"})


class StructuredOutputs(Body):
    """vLLM's constraints, of which a request gives one."""

    json_schema: str | dict[str, Any] | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None

    ENGINE_FIELDS: ClassVar[Rules] = vllm(
        "whitespace_pattern", disable_any_whitespace=False, disable_additional_properties=False
    )


class OpenAIRequest(ModelFields, CacheFields, SamplingFields, TrainerFields):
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
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    ENGINE_FIELDS: ClassVar[Rules] = {
        **SGLANG_FIELDS,
        **TRAINER_FIELDS,
        **rewritten("rid", "lora_path"),
        **sglang("regex", "ebnf", "stop_regex", "custom_params", no_stop_trim=False),
        **sglang(return_meta_info=False),
        **sglang(return_cached_tokens_details=False, return_spec_tokens_details=False),
        **vllm(**VLLM_SAMPLING),
        **vllm("kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
        **vllm(return_tokens_as_token_ids=False, return_weight_versions=False),
        **vllm(routed_experts_prompt_start=0),
        **both_engines("stop_token_ids", "cache_salt", min_tokens=0, repetition_penalty=1),
        **both_engines(skip_special_tokens=True, return_token_ids=False),
        **no_engine("structural_tag", "guided_whitespace_pattern"),
    }
    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"session_id", "request_id", "custom_labels", "stream_interval"}
        | {"prediction", "prompt_cache_options", "prompt_cache_retention"}
        | {"guided_decoding_backend", "mm_payload", "return_mm_kwargs", "return_token_offsets"}
    )
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
        | {"spaces_between_special_tokens", "priority"}
    )

    @classmethod
    def for_http_worker(cls, read: Reader) -> dict[str, Any]:
        changes = super().for_http_worker(read)
        # The old name stays beside the new one, so that every release of vLLM finds its own.
        if guided := {key: value for old, key in GUIDED_FIELDS.items() if (value := read(old))}:
            given = read("structured_outputs")
            changes["structured_outputs"] = guided | given if isinstance(given, dict) else guided
        return changes


class CompletionRequest(OpenAIRequest):
    prompt: str | TokenIds | Texts | TokenIdBatch
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Count | None = None
    add_special_tokens: bool = True

    ENGINE_FIELDS: ClassVar[Rules] = {
        **OpenAIRequest.ENGINE_FIELDS,
        **rewritten("max_completion_tokens"),
        **sglang("json_schema", "mm_processor_kwargs"),
        # SGLang declares `suffix` and `best_of`, and reads neither.
        **vllm("suffix", "prompt_embeds", add_special_tokens=True),
        **no_engine(best_of=1),
    }

    @classmethod
    def for_http_worker(cls, read: Reader) -> dict[str, Any]:
        changes = super().for_http_worker(read)
        if (most := read("max_completion_tokens")) is not None:
            changes["max_tokens"] = most
        if (best_of := read("best_of")) and best_of == read("n"):
            changes["best_of"] = None
        return changes


def switch_for_http_worker(read: Reader) -> dict[str, Any]:
    """The engines read `enable_thinking` only among the template's variables."""
    if (switch := read("enable_thinking")) is None:
        return {}
    given = read("chat_template_kwargs") or {}
    if not isinstance(given, dict):  # That is the worker's to refuse.
        return {}
    return {"chat_template_kwargs": {"enable_thinking": switch, **given}}


class ChatRequest(OpenAIRequest, Conversation):
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    input_ids: TokenIds | None = None  # the prompt, in place of the rendered messages
    logprobs: bool = False
    top_logprobs: TopCount = 0

    ENGINE_FIELDS: ClassVar[Rules] = {
        **OpenAIRequest.ENGINE_FIELDS,
        **rewritten("enable_thinking"),
        **sglang("input_ids", "thinking", "reasoning", "task", "doc_split_options"),
        **sglang(separate_reasoning=True, stream_reasoning=True),
        **sglang(return_input_ids_in_sglext=False, return_output_ids_in_sglext=False),
        **vllm("chat_template", "documents", "media_io_kwargs"),
        **vllm(add_special_tokens=False, add_generation_prompt=True),
        **vllm(echo=False, include_reasoning=True, return_prompt_text=False),
        **both_engines("mm_processor_kwargs"),
        **no_engine("json_schema", "functions", "function_call", "moderation"),
        **no_engine("audio", "web_search_options", modalities=["text"]),
        "verbosity": Rule(None, "medium", is_hint=True),
    }

    @classmethod
    def for_http_worker(cls, read: Reader) -> dict[str, Any]:
        return super().for_http_worker(read) | switch_for_http_worker(read)
