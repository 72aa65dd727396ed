from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("rid", "input_ids", "stream", "sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob", "bootstrap_host", "bootstrap_port", "bootstrap_room", "image_data", "extra_key", "priority", "cache_salt", "require_reasoning")
    RID_FIELD_NUMBER: _ClassVar[int]
    INPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_PARAMS_FIELD_NUMBER: _ClassVar[int]
    RETURN_LOGPROB_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_START_LEN_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_NUM_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_LOGPROB_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_HOST_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_PORT_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_ROOM_FIELD_NUMBER: _ClassVar[int]
    IMAGE_DATA_FIELD_NUMBER: _ClassVar[int]
    EXTRA_KEY_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    REQUIRE_REASONING_FIELD_NUMBER: _ClassVar[int]
    rid: OneString
    input_ids: OneIds
    stream: bool
    sampling_params: OneSampling
    return_logprob: OneBool
    logprob_start_len: OneInt
    top_logprobs_num: OneInt
    token_ids_logprob: OneIds
    bootstrap_host: OneNullableString
    bootstrap_port: OneNullableInt
    bootstrap_room: OneNullableInt
    image_data: Media
    extra_key: OneString
    priority: int
    cache_salt: OneString
    require_reasoning: bool
    def __init__(self, rid: _Optional[_Union[OneString, _Mapping]] = ..., input_ids: _Optional[_Union[OneIds, _Mapping]] = ..., stream: _Optional[bool] = ..., sampling_params: _Optional[_Union[OneSampling, _Mapping]] = ..., return_logprob: _Optional[_Union[OneBool, _Mapping]] = ..., logprob_start_len: _Optional[_Union[OneInt, _Mapping]] = ..., top_logprobs_num: _Optional[_Union[OneInt, _Mapping]] = ..., token_ids_logprob: _Optional[_Union[OneIds, _Mapping]] = ..., bootstrap_host: _Optional[_Union[OneNullableString, _Mapping]] = ..., bootstrap_port: _Optional[_Union[OneNullableInt, _Mapping]] = ..., bootstrap_room: _Optional[_Union[OneNullableInt, _Mapping]] = ..., image_data: _Optional[_Union[Media, _Mapping]] = ..., extra_key: _Optional[_Union[OneString, _Mapping]] = ..., priority: _Optional[int] = ..., cache_salt: _Optional[_Union[OneString, _Mapping]] = ..., require_reasoning: _Optional[bool] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("many",)
    class Source(_message.Message):
        __slots__ = ("url",)
        URL_FIELD_NUMBER: _ClassVar[int]
        url: str
        def __init__(self, url: _Optional[str] = ...) -> None: ...
    class Entry(_message.Message):
        __slots__ = ("value",)
        VALUE_FIELD_NUMBER: _ClassVar[int]
        value: Media.Source
        def __init__(self, value: _Optional[_Union[Media.Source, _Mapping]] = ...) -> None: ...
    class List(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Media.Entry]
        def __init__(self, items: _Optional[_Iterable[_Union[Media.Entry, _Mapping]]] = ...) -> None: ...
    MANY_FIELD_NUMBER: _ClassVar[int]
    many: Media.List
    def __init__(self, many: _Optional[_Union[Media.List, _Mapping]] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_new_tokens", "stop", "stop_token_ids", "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "min_new_tokens", "json_schema", "regex", "ebnf", "structural_tag", "ignore_eos", "stream_interval", "logit_bias", "sampling_seed", "custom_params", "use_remaining_context")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    EBNF_FIELD_NUMBER: _ClassVar[int]
    STRUCTURAL_TAG_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    STREAM_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_SEED_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_PARAMS_FIELD_NUMBER: _ClassVar[int]
    USE_REMAINING_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    max_new_tokens: int
    stop: ManyStrings
    stop_token_ids: Ints
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    min_new_tokens: int
    json_schema: str
    regex: str
    ebnf: str
    structural_tag: str
    ignore_eos: bool
    stream_interval: int
    logit_bias: _containers.ScalarMap[str, float]
    sampling_seed: int
    custom_params: str
    use_remaining_context: bool
    def __init__(self, max_new_tokens: _Optional[int] = ..., stop: _Optional[_Union[ManyStrings, _Mapping]] = ..., stop_token_ids: _Optional[_Union[Ints, _Mapping]] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., min_new_tokens: _Optional[int] = ..., json_schema: _Optional[str] = ..., regex: _Optional[str] = ..., ebnf: _Optional[str] = ..., structural_tag: _Optional[str] = ..., ignore_eos: _Optional[bool] = ..., stream_interval: _Optional[int] = ..., logit_bias: _Optional[_Mapping[str, float]] = ..., sampling_seed: _Optional[int] = ..., custom_params: _Optional[str] = ..., use_remaining_context: _Optional[bool] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("frame", "error")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    frame: Frame
    error: Failure
    def __init__(self, frame: _Optional[_Union[Frame, _Mapping]] = ..., error: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("meta_info", "output_ids")
    META_INFO_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    meta_info: Meta
    output_ids: Ids
    def __init__(self, meta_info: _Optional[_Union[Meta, _Mapping]] = ..., output_ids: _Optional[_Union[Ids, _Mapping]] = ...) -> None: ...

class Meta(_message.Message):
    __slots__ = ("prompt_tokens", "completion_tokens", "finish_reason", "output_token_logprobs", "input_token_logprobs", "output_top_logprobs", "input_top_logprobs", "output_token_ids_logprobs", "cached_tokens", "weight_version")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKEN_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    INPUT_TOKEN_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    INPUT_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKEN_IDS_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    completion_tokens: int
    finish_reason: Finish
    output_token_logprobs: Logprobs
    input_token_logprobs: Logprobs
    output_top_logprobs: _containers.RepeatedCompositeFieldContainer[Row]
    input_top_logprobs: _containers.RepeatedCompositeFieldContainer[Row]
    output_token_ids_logprobs: _containers.RepeatedCompositeFieldContainer[Row]
    cached_tokens: int
    weight_version: str
    def __init__(self, prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ..., finish_reason: _Optional[_Union[Finish, _Mapping]] = ..., output_token_logprobs: _Optional[_Union[Logprobs, _Mapping]] = ..., input_token_logprobs: _Optional[_Union[Logprobs, _Mapping]] = ..., output_top_logprobs: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., input_top_logprobs: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., output_token_ids_logprobs: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., cached_tokens: _Optional[int] = ..., weight_version: _Optional[str] = ...) -> None: ...

class Logprob(_message.Message):
    __slots__ = ("logprob", "token_id")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    token_id: int
    def __init__(self, logprob: _Optional[float] = ..., token_id: _Optional[int] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Logprob]
    def __init__(self, entries: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("row",)
    ROW_FIELD_NUMBER: _ClassVar[int]
    row: Logprobs
    def __init__(self, row: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("stop", "length", "abort", "unknown")
    class Stop(_message.Message):
        __slots__ = ("matched",)
        MATCHED_FIELD_NUMBER: _ClassVar[int]
        matched: Finish.Matched
        def __init__(self, matched: _Optional[_Union[Finish.Matched, _Mapping]] = ...) -> None: ...
    class Matched(_message.Message):
        __slots__ = ("token", "text")
        TOKEN_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        token: int
        text: str
        def __init__(self, token: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...
    class Abort(_message.Message):
        __slots__ = ("message", "status_code")
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        STATUS_CODE_FIELD_NUMBER: _ClassVar[int]
        message: str
        status_code: int
        def __init__(self, message: _Optional[str] = ..., status_code: _Optional[int] = ...) -> None: ...
    STOP_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    stop: Finish.Stop
    length: Empty
    abort: Finish.Abort
    unknown: str
    def __init__(self, stop: _Optional[_Union[Finish.Stop, _Mapping]] = ..., length: _Optional[_Union[Empty, _Mapping]] = ..., abort: _Optional[_Union[Finish.Abort, _Mapping]] = ..., unknown: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("error",)
    class Body(_message.Message):
        __slots__ = ("message", "code")
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        CODE_FIELD_NUMBER: _ClassVar[int]
        message: str
        code: int
        def __init__(self, message: _Optional[str] = ..., code: _Optional[int] = ...) -> None: ...
    ERROR_FIELD_NUMBER: _ClassVar[int]
    error: Failure.Body
    def __init__(self, error: _Optional[_Union[Failure.Body, _Mapping]] = ...) -> None: ...

class AbortRequest(_message.Message):
    __slots__ = ("rid",)
    RID_FIELD_NUMBER: _ClassVar[int]
    rid: str
    def __init__(self, rid: _Optional[str] = ...) -> None: ...

class Health(_message.Message):
    __slots__ = ("healthy",)
    HEALTHY_FIELD_NUMBER: _ClassVar[int]
    healthy: bool
    def __init__(self, healthy: _Optional[bool] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("model_path", "served_model_name", "tokenizer_path", "preferred_sampling_params", "weight_version")
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    SERVED_MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_PATH_FIELD_NUMBER: _ClassVar[int]
    PREFERRED_SAMPLING_PARAMS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    model_path: str
    served_model_name: str
    tokenizer_path: str
    preferred_sampling_params: str
    weight_version: str
    def __init__(self, model_path: _Optional[str] = ..., served_model_name: _Optional[str] = ..., tokenizer_path: _Optional[str] = ..., preferred_sampling_params: _Optional[str] = ..., weight_version: _Optional[str] = ...) -> None: ...

class ServerInfo(_message.Message):
    __slots__ = ("max_context_length", "max_total_num_tokens", "port", "incremental_streaming_output", "disaggregation_mode", "deployment_info", "skip_tokenizer_init", "num_reserved_tokens", "instance_id")
    class Deployment(_message.Message):
        __slots__ = ("disaggregation_bootstrap_port",)
        DISAGGREGATION_BOOTSTRAP_PORT_FIELD_NUMBER: _ClassVar[int]
        disaggregation_bootstrap_port: int
        def __init__(self, disaggregation_bootstrap_port: _Optional[int] = ...) -> None: ...
    MAX_CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    INCREMENTAL_STREAMING_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    DISAGGREGATION_MODE_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENT_INFO_FIELD_NUMBER: _ClassVar[int]
    SKIP_TOKENIZER_INIT_FIELD_NUMBER: _ClassVar[int]
    NUM_RESERVED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    max_context_length: int
    max_total_num_tokens: int
    port: int
    incremental_streaming_output: bool
    disaggregation_mode: str
    deployment_info: ServerInfo.Deployment
    skip_tokenizer_init: bool
    num_reserved_tokens: int
    instance_id: str
    def __init__(self, max_context_length: _Optional[int] = ..., max_total_num_tokens: _Optional[int] = ..., port: _Optional[int] = ..., incremental_streaming_output: _Optional[bool] = ..., disaggregation_mode: _Optional[str] = ..., deployment_info: _Optional[_Union[ServerInfo.Deployment, _Mapping]] = ..., skip_tokenizer_init: _Optional[bool] = ..., num_reserved_tokens: _Optional[int] = ..., instance_id: _Optional[str] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Ids(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ManyStrings(_message.Message):
    __slots__ = ("many",)
    class List(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, items: _Optional[_Iterable[str]] = ...) -> None: ...
    MANY_FIELD_NUMBER: _ClassVar[int]
    many: ManyStrings.List
    def __init__(self, many: _Optional[_Union[ManyStrings.List, _Mapping]] = ...) -> None: ...

class Ints(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, items: _Optional[_Iterable[int]] = ...) -> None: ...

class OneBool(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: bool
    def __init__(self, one: _Optional[bool] = ...) -> None: ...

class OneInt(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: int
    def __init__(self, one: _Optional[int] = ...) -> None: ...

class OneString(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: str
    def __init__(self, one: _Optional[str] = ...) -> None: ...

class OneIds(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: Ids
    def __init__(self, one: _Optional[_Union[Ids, _Mapping]] = ...) -> None: ...

class OneSampling(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: Sampling
    def __init__(self, one: _Optional[_Union[Sampling, _Mapping]] = ...) -> None: ...

class OneNullableInt(_message.Message):
    __slots__ = ("value",)
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: OneInt
    def __init__(self, value: _Optional[_Union[OneInt, _Mapping]] = ...) -> None: ...

class OneNullableString(_message.Message):
    __slots__ = ("value",)
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: OneString
    def __init__(self, value: _Optional[_Union[OneString, _Mapping]] = ...) -> None: ...
