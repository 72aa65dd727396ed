"""What the three routes' bodies share."""

from array import array
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator, model_validator

from tokenway_pipeline.base import limits
from tokenway_pipeline.preparation.field_rules import Rules, sglang


def _whole_number(value: Any) -> Any:
    """Some JSON writers have no integer type, and send 16 as 16.0."""
    return int(value) if type(value) is float and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _check_ids(value: Any, check: Callable[[Any], Any]) -> Any:
    if type(value) is array:  # A long prompt arrives packed, and so can hold nothing but ids.
        return value
    # A writer without integers sends every id as a float, so the first one tells.
    if type(value) is list and value and type(value[0]) is float:
        value = [_whole_number(number) for number in value]
    return check(value)


_WHOLE = BeforeValidator(_whole_number)
Int = Annotated[int, Field(ge=-(2**63), lt=2**63), _WHOLE]
Count = Annotated[int, Field(ge=0, le=limits.MAX_INT32), _WHOLE]
CountOrOff = Annotated[int, Field(ge=-1, le=limits.MAX_INT32), _WHOLE]
SampleCount = Annotated[int, Field(ge=1, le=limits.MAX_N), _WHOLE]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS), _WHOLE]
TokenIds = Annotated[
    list[Annotated[int, Field(ge=0)]], Field(fail_fast=True), WrapValidator(_check_ids)
]
TokenIdBatch = Annotated[list[TokenIds], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=limits.MAX_STOP_CHARS)]],
    Field(max_length=limits.MAX_STOP_STRINGS),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]


# Gives a field of a body that nothing has checked, or None.
Reader = Callable[[str], Any]


class Body(BaseModel):
    """A JSON object from a client. Null means unset, and undeclared fields are kept aside.

    The router honours a declared field itself. The tables class the other fields that it knows.
    """

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    # Which HTTP workers read a field. Unless it is declared too, no other worker can serve it.
    ENGINE_FIELDS: ClassVar[Rules] = {}
    # Fields that leave the output as it is, and have an effect that a gRPC worker does not give.
    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset()
    # Fields that ask for nothing in the output.
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset()
    # Fields in which null has a meaning of its own.
    NULLABLE_FIELDS: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and None in fields.values():
            keep = cls.NULLABLE_FIELDS
            return {k: v for k, v in fields.items() if v is not None or k in keep}
        return fields

    @classmethod
    def for_http_worker(cls, read: Reader) -> dict[str, Any]:
        """The fields to write over a relayed body, where the engines spell one differently."""
        return {}


class ModelFields(Body):
    """Which model, and which of its LoRA adapters."""

    model: str | None = None
    lora_path: str | list[str | None] | None = None


class CacheFields(Body):
    """What keeps requests apart in an engine's prefix cache. A list has one for each prompt."""

    cache_salt: str | Texts | None = None
    extra_key: str | Texts | None = None


class SamplingFields(Body):
    """The sampling parameters that have one name on every route. None takes the default."""

    temperature: Annotated[float, Field(ge=0, le=1e30)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: CountOrOff | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] | None = None
    n: SampleCount = 1
    stop: StopStrings | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    # Changes nothing with a tokenizer.json, here or in the engine.
    spaces_between_special_tokens: bool = True
    logit_bias: dict[str, Annotated[float, Field(ge=-1e30, le=1e30)]] | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    custom_params: dict[str, Any] | None = None

    @classmethod
    def for_http_worker(cls, read: Reader) -> dict[str, Any]:
        if read("top_p") == 0:
            return {"top_p": 1.0, "top_k": 1}
        return {"top_k": -1} if read("top_k") == 0 else {}


class TrainerFields(Body):
    """The outputs that RL trainers ask for. docs/rl.md describes them."""

    return_routed_experts: bool = False
    routed_experts_start_len: Int = 0
    return_indexer_topk: bool = False
    return_outputs_via_store: bool = False
    return_hidden_states: bool | Literal["last"] = False
    return_sampling_mask: bool = False
    sampling_logprobs_mode: Literal["selected", "support"] | None = None
    return_prompt_token_ids: bool = False
    return_flat_raw_top_logprobs: bool = False
    return_flat_raw_output_top_logprobs: bool = False
    return_flat_raw_top_logprobs_b64: bool | None = None
    return_flat_raw_sampling_mask: bool = False
    return_flat_raw_sampling_mask_b64: bool | None = None


TRAINER_FIELDS = sglang(**dict.fromkeys(TrainerFields.model_fields, False))
