"""OpenAI's Responses API, which the Open Responses specification describes.

A request becomes a chat (`items`, `tools`), and its output becomes items again (`writing`).
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.json import to_json
from tokenway_pipeline.base.records import Record, replace
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.dialects.responses.items import Transcript, kind_of
from tokenway_pipeline.dialects.responses.request import Json, ResponsesRequest, text_at
from tokenway_pipeline.dialects.responses.storing import (
    ID_MARK,
    Recalled,
    ResponseStore,
    is_another_tenants,
    new_response_id,
    new_worker_response_id,
)
from tokenway_pipeline.dialects.responses.tools import Toolbox
from tokenway_pipeline.dialects.responses.writing import ResponseWriter
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.ports.engine import Constraint, LogprobOptions, RequestKind
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import Payload, as_utf8
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.generation import (
    ChatPrompt,
    Generation,
    Length,
    SampleOptions,
    Task,
)
from tokenway_pipeline.preparation.prepared import Prepared, Request
from tokenway_pipeline.preparation.sampling import read_constraints
from tokenway_pipeline.processing.writers import ReplyWriter
from tokenway_pipeline.relay.rules import COMPLETION, PROMPT, RelayRules

_OWN_NAMES = {
    "messages[].reasoning_content": "input[].reasoning",
    "messages[].tool_calls[].function": "input[]",
    "messages[].tool_calls": "input[].function_call",
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
    "tools[].function": "tools[]",
}
_CHAT_FIELD = re.compile(rf"\bmessages\[(\d+)\]|^(?:{'|'.join(map(re.escape, _OWN_NAMES))})")


class _Head(Record):
    """All of an item that says whether it is a reference."""

    type: Any = None
    id: Any = None
    role: Any = None


class _References(Record):
    previous_response_id: str | None = None
    input: list[_Head] | str | None = None


class _Reading(Generation, kw_only=True):
    """With what the writer needs besides."""

    toolbox: Toolbox
    items: list[Json]


class ResponsesRelay(RelayRules):
    events_without_tokens = 8
    usage_keys = (
        *RelayRules.usage_keys,  # for the cached tokens, and a server that counts as for a chat
        (b'"input_tokens"', (PROMPT,)),
        (b'"output_tokens"', (COMPLETION,)),
    )
    reads_salt = Feature.SGLANG_OR_VLLM_HTTP

    def id_to_store_under(self, tenant: Tenant) -> str:
        return new_worker_response_id(tenant)


class ResponsesDialect(Dialect[ResponsesRequest]):
    path = "/v1/responses"
    task = Task.GENERATE
    relay = ResponsesRelay()
    schemas = (ResponsesRequest,)
    summary = "OpenAI's responses"
    streams = True
    history_field = "input"
    recalls = True

    def __init__(self, store: ResponseStore, recalled: Recalled | None = None) -> None:
        self._store = store
        self._recalled = recalled or Recalled()

    async def recall(self, request: Request) -> Request:
        body = as_utf8(request.body)
        if ID_MARK.encode() not in body:
            return request
        try:
            named = msgspec.json.decode(body, type=_References)
        except (ValueError, RecursionError):  # Preparation names the fault.
            return request
        heads = map(msgspec.structs.asdict, named.input if isinstance(named.input, list) else ())
        recalled = await self._store.recall(request.tenant, named.previous_response_id, heads)
        dialect = ResponsesDialect(self._store, recalled)
        return replace(request, dialect=dialect, recalled_bytes=recalled.size)

    def as_relay(self, request: Request, payload: Payload, pool: Pool) -> Prepared:
        if request.recalled_bytes:
            field = "previous_response_id" if self._recalled.turns else "input"
            cause = "names what the router stored, but the rest of the request needs an HTTP worker"
            raise FieldError(field, cause, code="unsupported_parameter")
        if request.settings.has_tenants:
            previous = payload.get(field := "previous_response_id")
            if isinstance(previous, str) and is_another_tenants(previous, request.tenant):
                raise self._store.unknown(field, previous, "previous_response_not_found")
        return super().as_relay(request, payload, pool)

    def read(self, body: ResponsesRequest, audit: Audit) -> Generation:
        if body.previous_response_id and not self._recalled.turns:
            field, code = "previous_response_id", "previous_response_not_found"
            raise self._store.unknown(field, body.previous_response_id, code)
        self._review(body, audit)
        toolbox, items = Toolbox(audit), self._resolve(body.input)
        toolbox.add(body.tools, "tools")
        transcript = Transcript(toolbox, audit)
        if body.instructions:
            transcript.add({"role": "system", "content": body.instructions}, "instructions")
        for item in self._recalled.history():
            transcript.add(item, "previous_response_id")
        for index, item in enumerate(items):
            transcript.add(item, f"input[{index}]")
        if body.reasoning and body.reasoning.context == "current_turn":
            transcript.forget_earlier_reasoning()
        prompt = ChatPrompt(
            _conversation(body, transcript, toolbox),
            "input",
            parallel_tool_calls=body.parallel_tool_calls,
            argument_patterns=toolbox.argument_patterns(),
        )
        return _Reading(
            new_response_id(),
            [prompt],
            [_sample_options(body)],
            body.stream,
            RequestKind.CHAT,
            cache_fields=body,
            rename=partial(_rename, transcript.fields),
            toolbox=toolbox,
            items=items,
        )

    def writer(
        self, body: ResponsesRequest, generation: Generation, model: Model, request: Request
    ) -> ReplyWriter[Any]:
        assert isinstance(generation, _Reading)
        save = None
        if self._store.is_on and body.store is not False:
            save = partial(
                self._store.save,
                tenant=request.tenant,
                items=generation.items,
                earlier=self._recalled.turns,
            )
        return ResponseWriter(body, generation.id, model.name, generation.toolbox, save)

    def _review(self, body: ResponsesRequest, audit: Audit) -> None:
        if body.text:
            audit.review_extras(body.text, "text.")
        if body.reasoning:
            audit.review_extras(body.reasoning, "reasoning.")
            if body.reasoning.summary in ("concise", "detailed"):
                audit.warn("reasoning.summary", "none is made: an item's content has the reasoning")
        if body.truncation == "auto":
            audit.warn("truncation", "nothing is dropped: a prompt that is too long is refused")
        if body.max_tool_calls is not None and body.tools:
            audit.warn("max_tool_calls", "ignored, since it counts the calls of hosted tools")
        if body.store and not self._store.is_on:
            audit.warn("store", "ignored, since this router runs with --disable-response-store")

    def _resolve(self, given: str | list[Json]) -> list[Json]:
        """The request's own items, with each reference replaced by the item that it names."""
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        stored, items, seen = self._recalled.output_items(), list(given), set()
        for index, item in enumerate(given):
            if kind_of(item) != "item_reference":
                continue
            item_id = text_at(item, "id", field := f"input[{index}]")
            if item_id in seen:
                raise FieldError(f"{field}.id", "is given twice")
            if item_id not in stored:
                raise self._store.unknown(f"{field}.id", item_id, "item_not_found")
            seen.add(item_id)
            items[index] = stored[item_id]
        return items


def _conversation(body: ResponsesRequest, transcript: Transcript, toolbox: Toolbox) -> Conversation:
    fields: Json = {
        "messages": transcript.messages,
        "tools": toolbox.as_functions(),
        "tool_choice": toolbox.read_choice(body.tool_choice),
        "chat_template_kwargs": body.chat_template_kwargs,
        "reasoning_effort": body.reasoning and body.reasoning.effort,
        "verbosity": body.text and body.text.verbosity,
        "enable_thinking": body.enable_thinking,
    }
    return Conversation.model_validate(fields)


def _sample_options(body: ResponsesRequest) -> SampleOptions:
    constraints = read_constraints(body)
    match body.text and body.text.format:
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            constraints["text.format"] = Constraint("json_schema", '{"type":"object"}')
        case {"type": "json_schema", "schema": dict(schema)}:
            constraints["text.format"] = Constraint("json_schema", to_json(schema))
        case {"type": "json_schema"}:
            raise FieldError("text.format.schema", "must be a JSON object")
        case _:
            raise FieldError("text.format.type", "must be text, json_object or json_schema")
    most = body.max_output_tokens
    length = Length(most, "max_output_tokens", body.min_tokens, "min_tokens", most is None)
    has_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    logprobs = LogprobOptions(top=body.top_logprobs) if has_logprobs else None
    return SampleOptions(body, length, constraints, logprobs, seed=body.seed, seed_is_optional=True)


def _rename(message_fields: Sequence[str], text: str) -> str:
    def own_name(found: re.Match[str]) -> str:
        if found[1] and int(found[1]) < len(message_fields):
            return message_fields[int(found[1])]
        return _OWN_NAMES.get(found[0], found[0])

    return _CHAT_FIELD.sub(own_name, text)
