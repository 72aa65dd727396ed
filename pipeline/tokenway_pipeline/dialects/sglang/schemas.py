"""SGLang's `/generate`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from tokenway_pipeline.preparation.field_rules import (
    SGLANG_FIELDS,
    VLLM_SAMPLING,
    Rules,
    no_engine,
    sglang,
)
from tokenway_pipeline.preparation.schemas import (
    CacheFields,
    Count,
    CountOrOff,
    Int,
    ModelFields,
    Reader,
    SamplingFields,
    Texts,
    TokenIdBatch,
    TokenIds,
    TrainerFields,
)


class SamplingParams(SamplingFields):
    max_new_tokens: Count | None = 128
    min_new_tokens: Count = 0
    stream_interval: Annotated[Count, Field(ge=1)] | None = None
    sampling_seed: Int | None = None

    ENGINE_FIELDS: ClassVar[Rules] = {
        **no_engine(**VLLM_SAMPLING),
        **sglang("stop_regex", "watermark", beam_width=1),
        # SGLang works these out itself, and takes them from a client too.
        **sglang("stop_strs", "stop_regex_strs", stop_str_max_len=0, stop_regex_max_len=0),
        **sglang(is_normalized=False, ebnf_full_assistant=False),
    }
    # As in SGLang, an explicit null runs to the end of the context.
    NULLABLE_FIELDS: ClassVar[frozenset[str]] = frozenset({"max_new_tokens"})


class GenerateRequest(ModelFields, CacheFields, TrainerFields):
    """In a batch, an option is either one value for all prompts or a list with one for each."""

    text: str | Texts | None = None
    input_ids: TokenIds | TokenIdBatch | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    rid: str | Texts | None = None
    stream: bool = False
    incremental_streaming_output: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: CountOrOff | list[CountOrOff] = -1
    top_logprobs_num: Count | list[Count] = 0
    token_ids_logprob: TokenIds | list[TokenIds | None] | None = None
    return_text_in_logprobs: bool = False
    require_reasoning: bool = False

    ENGINE_FIELDS: ClassVar[Rules] = {
        **SGLANG_FIELDS,
        **no_engine(**VLLM_SAMPLING),
        **sglang("cache_salt", "lora_id", "max_thinking_tokens", background=False),
        **sglang("input_embeds", "positional_embed_overrides", "decision_layout"),
        **sglang("token_ids_logprob_rows", "token_indices_to_pool", "multi_item_delimiter_indices"),
        **sglang(bidir_prefix_len=-1, return_entropy=False, return_bytes=False),
        **sglang("image_data", "video_data", "audio_data", "mm_processor_kwargs"),
        **sglang("image_max_dynamic_patch", "video_max_dynamic_patch"),
        **sglang("encoder_urls", "encoder_handoff", "num_items_assigned"),
        **sglang("bootstrap_pair_key", "decode_tp_size", need_wait_for_mm_inputs=False),
    }
    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"session_id", "conversation_id", "routing_key", "kv_hints"}
        | {"log_metrics", "no_logs", "custom_labels", "external_trace_header"}
        | {"received_time", "http_worker_ipc"}
        | {"modalities", "mm_hashes", "mm_content_hashes", "mm_routing_labels"}
    )
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset({"user", "metadata", "store", "priority"})

    @classmethod
    def for_http_worker(cls, read: Reader) -> dict[str, Any]:
        def rewrite(one: Any) -> Any:
            return one | SamplingParams.for_http_worker(one.get) if isinstance(one, dict) else one

        given = read("sampling_params")
        params = list(map(rewrite, given)) if isinstance(given, list) else rewrite(given)
        return {} if params == given else {"sampling_params": params}


class StopFinish(BaseModel):
    type: Literal["stop"]
    matched: int | str | None


class LengthFinish(BaseModel):
    type: Literal["length"]
    length: int


class AbortFinish(BaseModel):
    type: Literal["abort"]
    message: str
    status_code: int | None = None
    err_type: str | None = None


FinishReason = Annotated[StopFinish | LengthFinish | AbortFinish, Field(discriminator="type")]
# The logprob (null at a prompt's first position, and for minus infinity), the id, and its text.
TokenLogprob = tuple[float | None, int, str | None]


class WeightSpan(BaseModel):
    """The output's tokens from `start` up to `end` were sampled by these weights."""

    version: str
    start: int
    end: int


class MetaInfo(BaseModel):
    """The flat forms of the top logprobs and sampling masks come as further keys."""

    model_config = ConfigDict(extra="allow")

    id: str
    finish_reason: FinishReason | None  # null until a stream's last event
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    weight_version: str | None
    weight_versions: list[WeightSpan] | None = None  # at the end
    e2e_latency: float | None = None
    input_token_logprobs: list[TokenLogprob] | None = None
    output_token_logprobs: list[TokenLogprob] | None = None
    output_token_logprobs_length: int | None = None
    input_top_logprobs: list[list[TokenLogprob] | None] | None = None
    output_top_logprobs: list[list[TokenLogprob] | None] | None = None
    input_token_ids_logprobs: list[list[TokenLogprob] | None] | None = None
    output_token_ids_logprobs: list[list[TokenLogprob] | None] | None = None
    resumed: int | None = None  # how often another worker took over
    routed_experts: str | None = None  # base64 of int32, rows x layers x top-k
    indexer_topk: str | None = None
    indexer_topk_num_layers: int | None = None
    hidden_states: list[Any] | None = None
    output_store_ref: dict[str, Any] | None = None
    output_token_sampling_mask: list[list[int]] | None = None
    output_token_sampling_logprobs: list[float | None] | list[list[float | None]] | None = None
    output_token_sampling_mask_length: int | None = None


class GenerateResponse(BaseModel):
    """One sample, whole or as one event of a stream."""

    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    prompt_token_ids: list[int] | None = None
    index: int | None = None  # in the stream of a batch, or of `n > 1`
