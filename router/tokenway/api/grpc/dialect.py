"""The door's dialect: a request message is read as the fields of the HTTP body that it mirrors."""

import math
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tokenway.api.grpc.parsing import parse_request
from tokenway.api.grpc.writers import MessageForm, MessageReply
from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.base.limits import MAX_JSON_VALUES
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.dialects.openai.schemas import ChatRequest
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import Payload, parse_object
from tokenway_pipeline.preparation.generation import Generation
from tokenway_pipeline.preparation.prepared import Request

Json = dict[str, Any]

# These choose among the JSON forms of a reply.
_JSON_FORMS = ("stream", "stream_options", "incremental_streaming_output", "return_meta_info")
_ROW_OUTPUTS = ("return_routed_experts", "return_indexer_topk", "return_outputs_via_store")


class MessageDialect(Dialect[Any]):
    """One call's. It differs from the dialect that it mirrors only at the two ends."""

    quick_relay_bytes = 1 << 16
    request: "Translation | None" = None  # once the message has been read
    reply: MessageReply | None = None  # unless the request is only relayed

    def __init__(self, mirrored: Dialect[Any], kind: type[Message], *, stream: bool) -> None:
        self.path, self.task = mirrored.path, mirrored.task
        self.relay, self.schemas = mirrored.relay, mirrored.schemas
        self.streams = stream
        self._mirrored, self._kind = mirrored, kind

    def decode(self, body: bytes) -> Payload:
        self.request = Translation(parse_request(body, self._kind), stream=self.streams)
        return Payload(self.request.fields)

    def read(self, body: Any, audit: Audit) -> Generation:
        return self._mirrored.read(body, audit)

    def writer(
        self, body: Any, generation: Generation, model: Model, request: Request
    ) -> MessageReply:
        if isinstance(body, ChatRequest):
            has_ids = body.return_token_ids
            form = MessageForm(has_ids, has_ids or body.return_prompt_token_ids, True)
        else:
            form = MessageForm(True, body.return_prompt_token_ids, body.return_text_in_logprobs)
        self.reply = MessageReply(form)
        return self.reply


class Translation:
    def __init__(self, request: Message, *, stream: bool) -> None:
        self.warnings: list[str] = []
        self._listed_values = 0
        self.is_chat = isinstance(request, pb.ChatRequest)
        fields = self.fields = self._read(request, "")
        for name in fields:
            if name in _JSON_FORMS or name.startswith("return_flat_raw_"):
                raise FieldError(name, "shapes a JSON reply, so it has no meaning over gRPC")
        self.asks_for_rows = any(map(fields.get, _ROW_OUTPUTS))
        self._has_schema = self.is_chat and request.HasField("json_schema")
        if self.is_chat:
            self._complete_chat(stream)
        if stream:
            fields["stream"] = True

    @property
    def samples_per_prompt(self) -> int:
        params = self.fields if self.is_chat else self.fields.get("sampling_params")
        match params:
            case {"n": int(n)} | [{"n": int(n)}, *_]:
                return max(1, n)
        return 1

    def own_name(self, field: str) -> str:
        """What the message calls this field of the HTTP body."""
        if self._has_schema and field.startswith("response_format"):
            return "json_schema"
        return field.replace("].function.", "].")

    def _complete_chat(self, stream: bool) -> None:
        fields = self.fields
        fields.setdefault("messages", [])
        if fields.get("return_hidden_states") is True:
            raise FieldError("return_hidden_states", "must be last; only Generate gives all")
        if stream and fields.get("return_sampling_mask"):
            raise FieldError("return_sampling_mask", "comes only with a whole chat reply")
        if self._has_schema:
            if "response_format" in fields:
                raise FieldError("json_schema", "give either this or response_format, not both")
            schema = _json_object(fields.pop("json_schema"), "json_schema")
            named = {"name": "response", "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        # An HTTP worker must be asked for what every reply of this door holds.
        if stream:
            fields["stream_options"] = {"include_usage": True}
        elif self.asks_for_rows or fields.get("return_sampling_mask"):
            fields["return_meta_info"] = True

    def _read(self, message: Message, path: str) -> Json:
        unknown = UnknownFieldSet(message)
        for number in {unknown[index].field_number for index in range(len(unknown))}:
            self.warnings.append(f"{path}#{number}: ignored, since it is unknown to the router")
        fields = {
            field.name.removesuffix("_json"): self._value(field, value, path + field.name)
            for field, value in message.ListFields()
        }
        extra: Json = fields.pop("extra", {})
        fields = _as_over_http(message, fields)
        if twice := next((name for name in extra if name in fields), None):
            raise FieldError(path + twice, "is set both as a field and in extra_json")
        return fields | extra

    def _value(self, field: FieldDescriptor, value: Any, path: str) -> Any:
        if field.name.endswith("_json"):
            return _json_object(value, path)
        if field.name == "logit_bias":
            return {str(token): _finite(bias, path) for token, bias in value.items()}
        if isinstance(value, Message):
            return self._nested(value, path)
        if field.message_type is not None:
            return [self._nested(item, f"{path}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, float):
            return _finite(value, path)
        if isinstance(value, int | str):
            return value
        self._listed_values += len(value)
        if self._listed_values > MAX_JSON_VALUES:
            raise TokenwayError(413, f"{path}: holds over {MAX_JSON_VALUES} values", param=path)
        return value[:]

    def _nested(self, message: Message, path: str) -> Any:
        fields = self._read(message, path + ".")
        if not isinstance(message, pb.ToolChoice):
            return fields
        named = {"type": "function", "function": fields}
        return named if "name" in fields else fields.get("mode", "auto")


def _as_over_http(message: Message, fields: Json) -> Json:
    """The few places where a message differs from the body."""
    match message:
        case pb.Tool():
            return {"type": "function", "function": fields}
        case pb.ToolCall():
            function = {"name": message.name, "arguments": message.arguments or "{}"}
            return {"id": message.id, "type": "function", "function": function}
        case pb.SamplingParams(max_new_tokens=-1):
            return fields | {"max_new_tokens": None}
    if "return_hidden_states" in fields:
        if fields["return_hidden_states"] not in ("all", "last"):
            raise FieldError("return_hidden_states", "must be all or last")
        if fields["return_hidden_states"] == "all":
            fields["return_hidden_states"] = True
    return fields


def _json_object(text: str, path: str) -> Json:
    try:
        return parse_object(text.removeprefix("\ufeff").encode())
    except TokenwayError as error:
        raise FieldError(path, error.message.removeprefix("the request body ")) from None


def _finite(number: float, path: str) -> float:
    """JSON would make it null, which means unset."""
    if not math.isfinite(number):
        raise FieldError(path, "must be a finite number")
    return number
