"""Turns the Messages API's blocks into the messages that chat templates read."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from itertools import groupby
from typing import Any, TypeVar, cast

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.dialects.anthropic.schemas import (
    DocumentBlock,
    ImageBlock,
    Json,
    SearchResultBlock,
    TextBlock,
    ThinkingBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
    Turn,
)
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import validate
from tokenway_pipeline.preparation.conversation import Message
from tokenway_pipeline.preparation.schemas import Body

BodyT = TypeVar("BodyT", bound=Body)
Named = tuple[str, Json]  # a block or a part, after the client's name for where it came from

# Claude Code's system prompt opens with this line, and changes it in each request.
BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE_PREFIX = "tokenway.v1:"
_INDEX = re.compile(r"\[\d+\]")


def signature_of(omitted_thinking: str) -> str:
    """It carries the thinking that a client asked not to see, for the next turn's prompt."""
    return _SIGNATURE_PREFIX + b64encode(omitted_thinking.encode()).decode()


def checked(schema: type[BodyT], fields: Json, field: str, audit: Audit) -> BodyT:
    try:
        body = validate(schema, fields)
    except FieldError as error:
        error.param, error.message = f"{field}.{error.param}", f"{field}.{error.message}"
        raise
    if body.model_extra:
        audit.review_extras(body, _INDEX.sub("[]", field) + ".")
    return body


class History:
    def __init__(self, system: str | list[Json], turns: list[Turn], audit: Audit) -> None:
        self.messages: list[Message] = []
        # For each message, the client's names for it and for its parts.
        self.origins: list[tuple[str, list[str]]] = []
        self.named_tools: set[str] = set()  # in a call or a reference
        self._audit = audit
        self._add_system(_blocks(system, "system"), "system")
        last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
        for role, group in groupby(enumerate(turns), lambda numbered: numbered[1].role):
            run = [(index, turn, self._blocks_of(turn, index)) for index, turn in group]
            if role == "assistant":  # Some clients send each block of a reply as a message.
                self._add_reply([b for *_, blocks in run for b in blocks], f"messages[{run[0][0]}]")
                continue
            for index, turn, blocks in run:
                if role == "user":
                    self._add_user(blocks, f"messages[{index}]")
                elif turn.clear_at == "never" or index > last_user:
                    self._add_system(blocks, f"messages[{index}]")
        last = self.messages[-1] if self.messages else None
        if last == {"role": "assistant", "content": ""}:  # An empty prefill is none.
            del self.messages[-1], self.origins[-1]
        self.is_prefilled = bool(self.messages) and self.messages[-1]["role"] == "assistant"

    def _blocks_of(self, turn: Turn, index: int) -> list[Named]:
        field = f"messages[{index}]"
        if turn.model_extra:
            self._audit.review_extras(turn, "messages[].")
        if turn.role != "system" and (turn.output_config or turn.clear_at != "never"):
            name = "output_config" if turn.output_config else "clear_at"
            raise FieldError(f"{field}.{name}", "is only for a system message")
        if turn.content is None and not turn.output_config:
            raise FieldError(f"{field}.content", "is required")
        return _blocks(turn.content or [], f"{field}.content")

    def _add(self, role: str, parts: list[Named], field: str, **others: Any) -> None:
        """Clients write one text as a string in one request, and as a block in the next."""
        content: str | list[Json] = [part for _, part in parts] or ""
        if len(parts) == 1 and parts[0][1]["type"] == "text":
            content = parts[0][1]["text"]
        self.messages.append(cast(Message, {"role": role, "content": content, **others}))
        self.origins.append((field, [name for name, _ in parts]))

    def _add_system(self, blocks: list[Named], field: str) -> None:
        parts = []
        for name, block in blocks:
            if block.get("type") != "text":
                raise _unsupported(name, block, "text")
            text = checked(TextBlock, block, name, self._audit).text
            if text.startswith(BILLING_HEADER):
                text = text.partition("\n")[2]
            if text:
                parts.append((name, _text(text)))
        if parts:
            self._add("system", parts, field)

    def _add_user(self, blocks: list[Named], field: str) -> None:
        """Results come first, since nothing may stand between a call and its result."""
        parts: list[Named] = []
        for name, block in blocks:
            if block.get("type") == "tool_result":
                self._add_result(checked(ToolResultBlock, block, name, self._audit), name)
            else:
                parts += self._parts(name, block)
        if parts or not blocks:
            self._add("user", parts, field)

    def _add_result(self, result: ToolResultBlock, field: str) -> None:
        parts = self._parts_of(result.content or [], f"{field}.content")
        if result.is_error or result.status == "failed":  # Templates have no mark for it.
            if not parts or parts[0][1]["type"] != "text":
                parts.insert(0, (field, _text("Error")))
            elif (text := parts[0][1]["text"])[:5].lower() != "error":
                parts[0] = parts[0][0], _text(f"Error: {text}")
        self._add("tool", parts, field, tool_call_id=result.tool_use_id)

    def _add_reply(self, blocks: list[Named], field: str) -> None:
        text, thinking, calls, audit = "", "", [], self._audit
        for name, block in blocks:
            match block.get("type"):
                case "text":
                    text += checked(TextBlock, block, name, audit).text
                case "thinking":
                    thinking += _thinking_in(checked(ThinkingBlock, block, name, audit), name)
                case "tool_use":
                    call = checked(ToolUseBlock, block, name, audit)
                    self.named_tools.add(call.name)
                    function = {"name": call.name, "arguments": call.input}
                    calls.append({"id": call.id, "type": "function", "function": function})
                case "redacted_thinking":
                    cause = "left out, since only Anthropic can read it"
                    audit.warn("messages[].content[].redacted_thinking", cause)
                case _:
                    raise _unsupported(name, block, "text, thinking or tool_use")
        others = {"reasoning_content": thinking, "tool_calls": calls}
        present = {key: value for key, value in others.items() if value}
        self._add("assistant", [(field, _text(text))], field, **present)

    def _parts_of(self, content: str | list[Json], field: str) -> list[Named]:
        return [part for named in _blocks(content, field) for part in self._parts(*named)]

    def _parts(self, field: str, block: Json) -> Iterator[Named]:
        audit = self._audit
        match block.get("type"):
            case "text":
                yield field, _text(checked(TextBlock, block, field, audit).text)
            case "image":
                url = _image_url(checked(ImageBlock, block, field, audit).source, field)
                yield field, {"type": "image_url", "image_url": {"url": url}}
            case "document":
                document = checked(DocumentBlock, block, field, audit)
                yield from ((field, _text(t)) for t in (document.title, document.context) if t)
                yield from self._parts_of(*_document_content(document.source, field))
            case "search_result":
                result = checked(SearchResultBlock, block, field, audit)
                yield field, _text(f"{result.title} ({result.source})")
                yield from self._parts_of(result.content, f"{field}.content")
            case "tool_reference":
                name = checked(ToolReferenceBlock, block, field, audit).tool_name
                self.named_tools.add(name)
                yield field, _text(name)
            case _:
                raise _unsupported(field, block, "text, image, document or search_result")


def _blocks(content: str | list[Json], field: str) -> list[Named]:
    if isinstance(content, str):
        return [(field, _text(content))]
    return [(f"{field}[{index}]", block) for index, block in enumerate(content)]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _thinking_in(block: ThinkingBlock, field: str) -> str:
    if block.thinking or not block.signature.startswith(_SIGNATURE_PREFIX):
        return block.thinking
    try:
        return b64decode(block.signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
    except ValueError:
        raise FieldError(f"{field}.signature", "is not as the router wrote it") from None


def _image_url(source: Json, field: str) -> str:
    match source:
        case {"type": "base64", "media_type": str(media_type), "data": str(data)}:
            return f"data:{media_type};base64,{data}"
        case {"type": "url", "url": str(url)}:
            return url
    cause = "must be of type base64, with media_type and data, or of type url, with url"
    raise FieldError(f"{field}.source", cause, code="unsupported_parameter")


def _document_content(source: Json, field: str) -> tuple[str | list[Json], str]:
    match source:
        case {"type": "text", "data": str(text)}:
            return text, f"{field}.source.data"
        case {"type": "content", "content": str(text)}:
            return text, f"{field}.source.content"
        case {"type": "content", "content": list(items)} if all(type(i) is dict for i in items):
            return items, f"{field}.source.content"
    cause = "must be of type text, with data, or of type content; the router reads no PDF or file"
    raise FieldError(f"{field}.source", cause, code="unsupported_parameter")


def _unsupported(field: str, block: Json, known: str) -> FieldError:
    cause = f"is {str(block.get('type'))[:80]!r}, where the router takes {known}"
    return FieldError(f"{field}.type", cause, code="unsupported_parameter")
