"""The body of `/generate`. As in SGLang, an unknown field is an error only in `sampling_params`."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from grpc import StatusCode
from msgspec import UNSET, Meta, Struct, UnsetType

from tokenway_worker.errors import RequestError
from tokenway_worker.job import MaskMode

Count = Annotated[int, Meta(ge=0)]
HiddenStatesMode = bool | Literal["last"]
# msgspec cannot tell a list of ids from a list of lists by their types.
IdsOrBatch = list[Count | list[Count]]

T = TypeVar("T")

_UNMODELLED = (
    "image_data",
    "video_data",
    "audio_data",
    "input_embeds",
    "session_params",
    "token_ids_logprob_rows",
    "custom_logit_processor",
)


class SharedSampling(Struct, kw_only=True):
    """The sampling parameters that have the same name on every route."""

    n: Annotated[int, Meta(ge=1, le=1024)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Count, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Count] | None = None
    stop_regex: str | list[str] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    custom_params: dict[str, Any] | None = None


class SamplingParams(SharedSampling, kw_only=True, forbid_unknown_fields=True):
    max_new_tokens: Count | UnsetType | None = UNSET
    min_new_tokens: Count | None = None
    sampling_seed: int | None = None
    structural_tag: str | None = None
    stream_interval: int | None = None
    spaces_between_special_tokens: bool | None = None
    """Like SGLang with a fast tokenizer, this worker puts none there either way."""


class SharedFields(Struct, kw_only=True):
    """What every route takes at the top level. A list has an entry for each prompt of a batch."""

    rid: str | list[str] | None = None
    stream: bool | None = None
    bootstrap_host: str | list[str | None] | None = None
    bootstrap_port: int | list[int | None] | None = None
    bootstrap_room: int | list[int | None] | None = None
    routed_dp_rank: int | None = None
    lora_path: str | list[str | None] | None = None
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: int = 0
    return_indexer_topk: bool | None = None
    return_outputs_via_store: bool | None = None
    return_hidden_states: HiddenStatesMode | list[HiddenStatesMode] | None = None
    custom_logit_processor: Any = None


class GenerateBody(SharedFields, kw_only=True):
    text: str | list[str] | None = None
    input_ids: IdsOrBatch | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: int | list[int] | None = None
    top_logprobs_num: int | list[int] | None = None
    token_ids_logprob: IdsOrBatch | None = None
    return_text_in_logprobs: bool = False
    return_flat_raw_top_logprobs: bool = False
    return_flat_raw_output_top_logprobs: bool = False
    return_flat_raw_top_logprobs_b64: bool = False
    return_sampling_mask: bool | list[bool] | None = None
    sampling_logprobs_mode: MaskMode | list[MaskMode | None] | None = None
    return_flat_raw_sampling_mask: bool = False
    return_flat_raw_sampling_mask_b64: bool = False
    return_prompt_token_ids: bool = False
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    input_embeds: Any = None
    session_params: Any = None
    token_ids_logprob_rows: Any = None

    def unmodelled_fields(self) -> tuple[str, ...]:
        return tuple(field for field in _UNMODELLED if getattr(self, field))


def read_body(raw: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(raw, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(StatusCode.INVALID_ARGUMENT, str(error)) from None
