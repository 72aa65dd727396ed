"""The body of `/generate`. As in SGLang, an unknown field is an error only in `sampling_params`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, cast
from uuid import uuid4

import msgspec
from grpc import StatusCode
from msgspec import UNSET, Meta, Struct, UnsetType

from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.core.job import MaskMode
from tokenway_worker.errors import RefusalError, RequestError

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
    priority: int | None = None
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


@dataclass(frozen=True, slots=True)
class SampleSpec:
    """What the client asked for one sample."""

    body: GenerateBody
    id: str
    prompt: list[int]
    params: SamplingParams
    prompt_index: int
    sample_index: int

    def own(self, value: T | list[T] | list[T | None] | None) -> T | None:
        """This sample's share of a field of the body."""
        return value[self.prompt_index] if isinstance(value, list) else value

    @property
    def selected_ids(self) -> list[int]:
        lists = id_lists("token_ids_logprob", self.body.token_ids_logprob or [])
        return lists[self.prompt_index if len(lists) > 1 else 0]


def is_batch(body: GenerateBody) -> bool:
    return isinstance(body.text, list) or _is_nested(body.input_ids)


def split(body: GenerateBody, tokenizer: Tokenizer | None) -> list[SampleSpec]:
    """A body's samples: `n` for each prompt, prompt by prompt."""
    prompts = _prompts(body, tokenizer)
    _check_lengths(body, len(prompts))
    given = body.sampling_params or SamplingParams()
    all_params = given if isinstance(given, list) else [given] * len(prompts)
    if len({params.n for params in all_params}) > 1:
        raise RefusalError("n", "must be the same for all the prompts")
    return [
        SampleSpec(body, _id(body, at, params.n), prompt, params, at, sample)
        for at, (prompt, params) in enumerate(zip(prompts, all_params, strict=True))
        for sample in range(params.n)
    ]


def id_lists(field: str, ids: IdsOrBatch) -> list[list[int]]:
    if len(set(map(type, ids))) > 1:
        raise RefusalError(field, "mixes ids and lists")
    return cast(list[list[int]], ids if _is_nested(ids) else [ids])


def _is_nested(ids: list[Any] | None) -> bool:
    return bool(ids and isinstance(ids[0], list))


def _prompts(body: GenerateBody, tokenizer: Tokenizer | None) -> list[list[int]]:
    if body.input_ids is not None:
        return id_lists("input_ids", body.input_ids)
    if not body.text:
        raise RefusalError("text", "either this or input_ids is needed")
    if tokenizer is None:
        raise RefusalError("text", "needs a worker with a tokenizer; send input_ids")
    texts = body.text if isinstance(body.text, list) else [body.text]
    return [tokenizer.encode(text, add_special_tokens=True) for text in texts]


def _check_lengths(body: GenerateBody, prompts: int) -> None:
    if isinstance(body.rid, list) and not is_batch(body):
        raise RefusalError("rid", "must be a string for a single prompt")
    for field in body.__struct_fields__:
        value = getattr(body, field)
        if field in ("text", "input_ids", "input_embeds") or field.endswith(("_data", "_rows")):
            continue
        is_list = _is_nested(value) if field == "token_ids_logprob" else isinstance(value, list)
        if is_list and len(value) != prompts:
            raise RefusalError(field, f"has {len(value)} entries for {prompts} prompts")


def _id(body: GenerateBody, prompt_index: int, n: int) -> str:
    # SGLang discards the client's id when it draws several samples.
    if body.rid is None or n > 1:
        return uuid4().hex
    if isinstance(body.rid, list):
        return body.rid[prompt_index]
    return f"{body.rid}_{prompt_index}" if is_batch(body) else body.rid
