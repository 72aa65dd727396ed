"""`/v1/messages` and `/v1/messages/count_tokens`, and the shape of their errors."""

import re
from typing import Any, Literal

from pydantic import BaseModel

from tokenway_pipeline.base.errors import CONTEXT_EXCEEDED, FieldError, TokenwayError, WorkerError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.dialects.anthropic.reading import Chat, format_constraints
from tokenway_pipeline.dialects.anthropic.schemas import CountTokensRequest, Json, MessagesRequest
from tokenway_pipeline.dialects.anthropic.turns import BILLING_HEADER
from tokenway_pipeline.dialects.anthropic.writing import Asked, MessageReply, event
from tokenway_pipeline.dialects.dialect import BodyT, Dialect
from tokenway_pipeline.model import Model
from tokenway_pipeline.ports.engine import RequestKind
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import validate
from tokenway_pipeline.preparation.conversation import with_template_fields
from tokenway_pipeline.preparation.generation import (
    ChatPrompt,
    Generation,
    Length,
    SampleOptions,
    Task,
)
from tokenway_pipeline.preparation.prepared import Request
from tokenway_pipeline.preparation.prompts import PromptTooLongError, encode_text
from tokenway_pipeline.preparation.rendering import render_chat
from tokenway_pipeline.preparation.sampling import read_constraints
from tokenway_pipeline.preparation.schemas import Body
from tokenway_pipeline.preparation.tools import read_offer
from tokenway_pipeline.processing.writers import ReplyWriter
from tokenway_pipeline.relay.rules import CACHED, COMPLETION, PROMPT, LoraSpelling, RelayRules

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_BILLING_LINE = re.compile(re.escape(BILLING_HEADER).encode() + rb'[^"\\]*')


class MessagesRelay(RelayRules):
    events_without_tokens = 5
    usage_keys = (
        (b'"input_tokens"', (PROMPT,)),
        (b'"cache_creation_input_tokens"', (PROMPT,)),
        (b'"cache_read_input_tokens"', (PROMPT, CACHED)),
        (b'"output_tokens"', (COMPLETION,)),
    )

    def __init__(self, schema: type[Body], lora_spelling: LoraSpelling) -> None:
        self.schema, self.lora_spelling = schema, lora_spelling
        self.runs_the_model = schema is MessagesRequest

    def lasting_text(self, prompt: bytes) -> bytes:
        return _BILLING_LINE.sub(b"", prompt, count=1)


class AnthropicErrorDetails(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetails


class AnthropicDialect(Dialect[BodyT]):
    error_schema = AnthropicError

    def error(self, error: TokenwayError, *, in_stream: bool) -> bytes:
        message = error.message
        if isinstance(error, PromptTooLongError):  # On these words, Claude Code shortens it.
            message = f"prompt is too long: {error.size} > {error.most_tokens} maximum"
        elif isinstance(error, WorkerError) and error.code == CONTEXT_EXCEEDED:
            message = f"prompt is too long: {message}"
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        details: Json = {"type": _ERROR_TYPES.get(error.status, usual), "message": message}
        if error.param == "thread":  # On this code, the SDK's tool runner sends the whole history.
            details["details"] = {"error_code": "thread_unsupported_request"}
        if in_stream:
            return event("error", error=details)
        return encode({"type": "error", "error": details})


class MessagesDialect(AnthropicDialect[MessagesRequest]):
    path = "/v1/messages"
    task = Task.GENERATE
    relay = MessagesRelay(MessagesRequest, LoraSpelling.MODEL)
    schemas = (MessagesRequest,)
    keep_alive = event("ping")
    summary = "Anthropic's messages"
    streams = True
    history_field = "messages"

    def read(self, body: MessagesRequest, audit: Audit) -> Generation:
        if body.stop and body.stop_sequences:
            raise FieldError("stop", "cannot be combined with stop_sequences")
        chat = Chat(body, audit)
        length = Length(
            most=body.max_tokens,
            most_field="max_tokens",
            least=body.min_tokens,
            least_field="min_tokens",
            most_is_default=False,
            yields_to_context=True,
        )
        options = SampleOptions(
            body.model_copy(update={"stop": body.stop_sequences}) if body.stop_sequences else body,
            length,
            read_constraints(body) | format_constraints(body),
            stops_skip_reasoning=True,
        )
        prompt = ChatPrompt(chat.conversation, parallel_tool_calls=chat.parallel_tool_calls)
        return Generation(
            f"msg_{new_id()}",
            [prompt],
            [options],
            body.stream,
            RequestKind.CHAT,
            cache_fields=body,
            rename=chat.rename,
        )

    def writer(
        self, body: MessagesRequest, generation: Generation, model: Model, request: Request
    ) -> ReplyWriter[Any]:
        omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        return MessageReply(Asked(body.model or model.name, body.max_tokens, omits_thinking))


class CountTokensDialect(AnthropicDialect[CountTokensRequest]):
    path = "/v1/messages/count_tokens"
    task = Task.ANSWER
    relay = MessagesRelay(CountTokensRequest, LoraSpelling.IRRELEVANT)
    schemas = (CountTokensRequest,)
    summary = "Count the tokens of Anthropic's messages"

    def answer(self, fields: Json, model: Model, audit: Audit) -> Json:
        body = validate(CountTokensRequest, fields)
        audit.review_extras(body)
        chat = Chat(body, audit)
        try:
            conversation = with_template_fields(chat.conversation, model, audit)
            text = render_chat(conversation, read_offer(conversation), model.chat_template, audit)
        except FieldError as error:
            error.message = chat.rename(error.message)
            raise
        # An image leaves a need for an HTTP worker, which alone can count its tokens.
        audit.needs = {chat.rename(name): need for name, need in audit.needs.items()}
        audit.warnings = {chat.rename(k): chat.rename(v) for k, v in audit.warnings.items()}
        ids = encode_text(text, "messages", model, conversation.add_special_tokens)
        return {"input_tokens": len(ids)}
