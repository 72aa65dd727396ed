"""Puts a conversation's items in the form of a chat's messages."""

import base64
import json
from contextlib import suppress

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.dialects.responses.request import Json, objects, text_at
from tokenway_pipeline.dialects.responses.tools import (
    CUSTOM_ARGUMENT,
    TOOL_SEARCH,
    Toolbox,
    flat_name,
)
from tokenway_pipeline.preparation.audit import Audit

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_PART_DEFAULTS: dict[str, Json] = {
    "output_text": {"annotations": []},
    "input_image": {"detail": "auto"},
}
# Begins our `encrypted_content`, which is only encoded: its text stands beside it anyway.
_PACKED_REASONING = "tokenway.1."


def kind_of(item: Json) -> object:
    """A message and a reference may both leave out their type."""
    is_reference = item.get("id") and not item.get("role")
    return item.get("type") or ("item_reference" if is_reference else "message")


def as_listed(item: Json, item_id: str) -> Json:
    """An item that was accepted, in full, as a response would have it."""
    given = {key: value for key, value in item.items() if value is not None}
    listed = {"status": "completed", **given, "id": item_id, "type": kind_of(item)}
    if listed["type"] == "reasoning":
        listed.setdefault("summary", [])
    elif listed["type"] == "message":
        if isinstance(parts := item["content"], str):
            kind = "output_text" if item["role"] == "assistant" else "input_text"
            parts = [{"type": kind, "text": parts}]
        listed["content"] = [_PART_DEFAULTS.get(part["type"], {}) | part for part in parts]
    return listed


def pack_reasoning(text: str) -> str:
    """For clients that send back nothing else of a reasoning item."""
    return _PACKED_REASONING + base64.b64encode(text.encode()).decode()


class Transcript:
    """What the model wrote in one turn is several items, and becomes one message again."""

    def __init__(self, toolbox: Toolbox, audit: Audit) -> None:
        self.messages: list[Json] = []
        self.fields: list[str] = []  # where each message begins in the request
        self._toolbox = toolbox
        self._audit = audit

    def add(self, item: Json, field: str) -> None:
        match kind := kind_of(item):
            case "message":
                self._add_message(item, field)
            case "reasoning":
                if text := self._read_reasoning(item, field):
                    turn = self._turn(field)
                    turn["reasoning_content"] = turn.get("reasoning_content", "") + text
            case "function_call":
                self._add_call(item, field, text_at(item, "arguments", field))
            case "custom_tool_call":
                arguments = {CUSTOM_ARGUMENT: text_at(item, "input", field)}
                self._add_call(item, field, json.dumps(arguments, ensure_ascii=False))
            case "tool_search_call":
                text = json.dumps(item.get("arguments") or {}, ensure_ascii=False)
                self._add_call(item | {"name": TOOL_SEARCH}, field, text)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item, field, self._read_content(item, "output", field))
            case "tool_search_output":
                names = self._toolbox.add(item.get("tools"), f"{field}.tools")
                self._add_result(item, field, json.dumps({"loaded_tools": names}))
            case "additional_tools":
                self._toolbox.add(item.get("tools"), f"{field}.tools")
            case str():  # Compaction, and the calls of hosted tools.
                raise _unsupported(f"{field}.type", f"an item of type {kind[:40]!r}")
            case _:
                raise FieldError(f"{field}.type", "must be a string")

    def forget_earlier_reasoning(self) -> None:
        """All that came before the user last spoke."""
        is_earlier = False
        for message in reversed(self.messages):
            is_earlier |= message["role"] == "user"
            if is_earlier:
                message.pop("reasoning_content", None)

    def _append(self, message: Json, field: str) -> None:
        self.messages.append(message)
        self.fields.append(field)

    def _turn(self, field: str, *, for_call: bool = False) -> Json:
        """The assistant's open message. Text ends it, unless calls go with that text."""
        last = self.messages[-1] if self.messages else {}
        is_open = for_call or "tool_calls" in last or last.get("content") is None
        if last.get("role") != "assistant" or not is_open:
            self._append({"role": "assistant", "content": None}, field)
        return self.messages[-1]

    def _add_message(self, item: Json, field: str) -> None:
        if (role := item.get("role")) not in _ROLES:
            raise FieldError(f"{field}.role", "must be user, assistant, system or developer")
        content = self._read_content(item, "content", field)
        if role != "assistant":
            return self._append({"role": role, "content": content}, field)
        if isinstance(content, list):
            if any("text" not in part for part in content):
                raise FieldError(f"{field}.content", "can hold only text, as it is the assistant's")
            content = "".join(part["text"] for part in content)
        turn = self._turn(field)
        turn["content"] = (turn["content"] or "") + content
        return None

    def _add_call(self, item: Json, field: str, arguments: str) -> None:
        name = flat_name(text_at(item, "name", field), text_at(item, "namespace", field, ""))
        function = {"name": name, "arguments": arguments}
        call = {"id": text_at(item, "call_id", field), "type": "function", "function": function}
        self._turn(field, for_call=True).setdefault("tool_calls", []).append(call)

    def _add_result(self, item: Json, field: str, content: str | list[Json]) -> None:
        message = {"role": "tool", "content": content}
        if item.get("call_id") is None and item.get("name"):  # It answers no call of the model's.
            namespace = text_at(item, "namespace", field, "")
            message["name"] = flat_name(text_at(item, "name", field), namespace)
        else:
            message["tool_call_id"] = text_at(item, "call_id", field)
        self._append(message, field)

    def _read_content(self, item: Json, key: str, field: str) -> str | list[Json]:
        content, field = item.get(key), f"{field}.{key}"
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise FieldError(field, "must be a string or a list of parts")
        parts: list[Json] = []
        for at, part in objects(content, field):
            kind = text_at(part, "type", at)
            if kind in _TEXT_KEYS:
                parts.append({"type": "text", "text": text_at(part, _TEXT_KEYS[kind], at)})
            elif kind != "input_image":
                raise _unsupported(f"{at}.type", f"a part of type {kind[:40]!r}")
            elif part.get("file_id"):
                raise _unsupported(f"{at}.file_id", "an uploaded file")
            else:
                image = {"url": text_at(part, "image_url", at)}
                if (detail := text_at(part, "detail", at, "auto")) != "auto":
                    image["detail"] = detail
                parts.append({"type": "image_url", "image_url": image})
        return parts

    def _read_reasoning(self, item: Json, field: str) -> str:
        def texts(key: str) -> str:
            parts = objects(item.get(key) or [], f"{field}.{key}")
            return "\n\n".join(text_at(part, "text", at) for at, part in parts)

        if text := texts("content"):
            return text
        packed = text_at(item, "encrypted_content", field, "")
        if packed.startswith(_PACKED_REASONING):
            with suppress(ValueError):
                return base64.b64decode(packed.removeprefix(_PACKED_REASONING)).decode()
        if packed:
            self._audit.warn("input[].encrypted_content", "ignored, since another server wrote it")
        return texts("summary")


def _unsupported(field: str, what: str) -> FieldError:
    cause = f"{what} is not supported: only an http:// worker may take it"
    return FieldError(field, cause, code="unsupported_parameter")
