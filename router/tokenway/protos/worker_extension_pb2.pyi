from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Ability(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ABILITY_UNSPECIFIED: _ClassVar[Ability]
    ABILITY_SEED: _ClassVar[Ability]
    ABILITY_ROUTED_EXPERTS: _ClassVar[Ability]
    ABILITY_INDEXER_TOPK: _ClassVar[Ability]
    ABILITY_SAMPLING_MASK: _ClassVar[Ability]
    ABILITY_HIDDEN_STATES: _ClassVar[Ability]
    ABILITY_OUTPUT_STORE: _ClassVar[Ability]
    ABILITY_IMAGES: _ClassVar[Ability]
    ABILITY_CACHE_KEYS: _ClassVar[Ability]
    ABILITY_PRIORITY: _ClassVar[Ability]

class SamplingMaskMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SAMPLING_MASK_MODE_OFF: _ClassVar[SamplingMaskMode]
    SAMPLING_MASK_MODE_SELECTED: _ClassVar[SamplingMaskMode]
    SAMPLING_MASK_MODE_SUPPORT: _ClassVar[SamplingMaskMode]
ABILITY_UNSPECIFIED: Ability
ABILITY_SEED: Ability
ABILITY_ROUTED_EXPERTS: Ability
ABILITY_INDEXER_TOPK: Ability
ABILITY_SAMPLING_MASK: Ability
ABILITY_HIDDEN_STATES: Ability
ABILITY_OUTPUT_STORE: Ability
ABILITY_IMAGES: Ability
ABILITY_CACHE_KEYS: Ability
ABILITY_PRIORITY: Ability
SAMPLING_MASK_MODE_OFF: SamplingMaskMode
SAMPLING_MASK_MODE_SELECTED: SamplingMaskMode
SAMPLING_MASK_MODE_SUPPORT: SamplingMaskMode

class ModelInfoExtension(_message.Message):
    __slots__ = ("announcement",)
    ANNOUNCEMENT_FIELD_NUMBER: _ClassVar[int]
    announcement: Announcement
    def __init__(self, announcement: _Optional[_Union[Announcement, _Mapping]] = ...) -> None: ...

class Announcement(_message.Message):
    __slots__ = ("abilities",)
    ABILITIES_FIELD_NUMBER: _ClassVar[int]
    abilities: _containers.RepeatedScalarFieldContainer[Ability]
    def __init__(self, abilities: _Optional[_Iterable[_Union[Ability, str]]] = ...) -> None: ...

class GenerateRequestExtension(_message.Message):
    __slots__ = ("options",)
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    options: Options
    def __init__(self, options: _Optional[_Union[Options, _Mapping]] = ...) -> None: ...

class Options(_message.Message):
    __slots__ = ("seed", "routed_experts_start", "indexer_topk_start", "hidden_states_start", "sampling_mask", "outputs_via_store", "image_urls", "cache_salt", "extra_key", "piece_bytes", "priority")
    SEED_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_START_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_START_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_START_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_MASK_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_VIA_STORE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_URLS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    EXTRA_KEY_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    seed: int
    routed_experts_start: int
    indexer_topk_start: int
    hidden_states_start: int
    sampling_mask: SamplingMaskMode
    outputs_via_store: bool
    image_urls: _containers.RepeatedScalarFieldContainer[str]
    cache_salt: str
    extra_key: str
    piece_bytes: int
    priority: int
    def __init__(self, seed: _Optional[int] = ..., routed_experts_start: _Optional[int] = ..., indexer_topk_start: _Optional[int] = ..., hidden_states_start: _Optional[int] = ..., sampling_mask: _Optional[_Union[SamplingMaskMode, str]] = ..., outputs_via_store: _Optional[bool] = ..., image_urls: _Optional[_Iterable[str]] = ..., cache_salt: _Optional[str] = ..., extra_key: _Optional[str] = ..., piece_bytes: _Optional[int] = ..., priority: _Optional[int] = ...) -> None: ...

class GenerateResponseExtension(_message.Message):
    __slots__ = ("outputs",)
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: Outputs
    def __init__(self, outputs: _Optional[_Union[Outputs, _Mapping]] = ...) -> None: ...

class Outputs(_message.Message):
    __slots__ = ("weight_version", "sampling_masks", "routed_experts", "indexer_topk", "hidden_states", "output_store_ref_json", "weight_versions")
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_MASKS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_STORE_REF_JSON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    weight_version: str
    sampling_masks: _containers.RepeatedCompositeFieldContainer[SamplingMask]
    routed_experts: Rows
    indexer_topk: Rows
    hidden_states: Rows
    output_store_ref_json: str
    weight_versions: _containers.RepeatedCompositeFieldContainer[VersionSpan]
    def __init__(self, weight_version: _Optional[str] = ..., sampling_masks: _Optional[_Iterable[_Union[SamplingMask, _Mapping]]] = ..., routed_experts: _Optional[_Union[Rows, _Mapping]] = ..., indexer_topk: _Optional[_Union[Rows, _Mapping]] = ..., hidden_states: _Optional[_Union[Rows, _Mapping]] = ..., output_store_ref_json: _Optional[str] = ..., weight_versions: _Optional[_Iterable[_Union[VersionSpan, _Mapping]]] = ...) -> None: ...

class VersionSpan(_message.Message):
    __slots__ = ("version", "start", "end")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    version: str
    start: int
    end: int
    def __init__(self, version: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class SamplingMask(_message.Message):
    __slots__ = ("token_ids", "logprobs")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("start", "shape", "data")
    START_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    start: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, start: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...
