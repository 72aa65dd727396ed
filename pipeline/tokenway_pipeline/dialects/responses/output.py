"""The items of a response's output, each of which writes its own events.

One item is open at a time. It is added, gets its text in deltas, and is done.
"""

import json
import re
from typing import Any

import pydantic_core

from tokenway_pipeline.base.json import encode
from tokenway_pipeline.dialects.responses.items import pack_reasoning
from tokenway_pipeline.dialects.responses.request import Json
from tokenway_pipeline.dialects.responses.tools import CUSTOM_ARGUMENT, ClientTool

_BEFORE_INPUT = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
_LONGEST_BEFORE_INPUT = 256
# Whole characters of a JSON string. Half a surrogate pair waits for its other half.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})+"
)


class Events:
    """A stream's numbered events, until they are taken. For a whole reply there are none."""

    __slots__ = ("count", "due", "is_stream")

    def __init__(self, *, is_stream: bool) -> None:
        self.is_stream = is_stream
        self.count = 0
        self.due = b""

    def emit(self, kind: str, **fields: Any) -> None:
        if self.is_stream:
            event = {"type": kind, "sequence_number": self.count, **fields}
            self.due += b"event: %b\ndata: %b\n\n" % (kind.encode(), encode(event))
            self.count += 1

    def take(self) -> bytes:
        due, self.due = self.due, b""
        return due


class Item:
    id_prefix: str
    event: str  # what the names of its text's events begin with

    def __init__(self) -> None:
        self.texts: list[str] = []
        # A delta's event, less its number and its text. Empty where a piece is not sent as it is.
        self.frame = b""

    def open(self, events: Events, item_id: str, index: int) -> None:
        self._events, self._id, self._index = events, item_id, index
        self._place: Json = {"item_id": item_id, "output_index": index}
        item = self._item("", "in_progress")
        events.emit("response.output_item.added", output_index=index, item=item)
        self._begin()

    def write(self, text: str) -> None:
        self.texts.append(text)
        if self.frame:
            self._events.due += self.frame % (self._events.count, encode(text))
            self._events.count += 1

    def close(self, status: str) -> Json:
        item = self._item(self._end("".join(self.texts)), status)
        self._events.emit("response.output_item.done", output_index=self._index, item=item)
        return item

    def _item(self, text: str, status: str) -> Json:
        raise NotImplementedError

    def _begin(self) -> None:
        """Sends what comes before the deltas."""

    def _end(self, text: str) -> str:
        """Sends what comes after them. Gives the final text."""
        return text

    def _set_frame(self, **fields: Any) -> None:
        if self._events.is_stream:
            kind = f"{self.event}.delta"
            head = kind.encode(), encode({"type": kind, **self._place, **fields})[:-1]
            self.frame = b'event: %b\ndata: %b,"sequence_number":%%d,"delta":%%b}\n\n' % head

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.emit(kind, **self._place, **fields)


class Message(Item):
    id_prefix, event = "msg", "response.output_text"

    def __init__(self) -> None:
        super().__init__()
        self._logprobs: list[Any] = []

    def write_scored(self, text: str, logprobs: list[Any]) -> None:
        self.texts.append(text)
        self._logprobs += logprobs
        self._emit(f"{self.event}.delta", delta=text, logprobs=logprobs)

    def _item(self, text: str, status: str) -> Json:
        content = [] if status == "in_progress" else [self._part(text)]
        fields = {"id": self._id, "type": "message", "status": status}
        return {**fields, "role": "assistant", "content": content}

    def _begin(self) -> None:
        self._place["content_index"] = 0
        self._emit("response.content_part.added", part=self._part(""))
        self._set_frame(logprobs=[])

    def _end(self, text: str) -> str:
        self._emit(f"{self.event}.done", text=text, logprobs=self._logprobs)
        self._emit("response.content_part.done", part=self._part(text))
        return text

    def _part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}


class Thought(Item):
    # The specification has `response.reasoning`, which OpenAI's clients do not know.
    id_prefix, event = "rs", "response.reasoning_text"

    def __init__(self, *, is_packed_too: bool) -> None:
        super().__init__()
        self._is_packed_too = is_packed_too

    def _item(self, text: str, status: str) -> Json:
        content = [{"type": "reasoning_text", "text": text}] if text else []
        packed = {"encrypted_content": pack_reasoning(text)} if text and self._is_packed_too else {}
        fields = {"id": self._id, "type": "reasoning", "status": status}
        return {**fields, "summary": [], "content": content, **packed}

    def _begin(self) -> None:
        self._place["content_index"] = 0
        self._emit("response.content_part.added", part={"type": "reasoning_text", "text": ""})
        self._set_frame()

    def _end(self, text: str) -> str:
        self._emit(f"{self.event}.done", text=text)
        self._emit("response.content_part.done", part={"type": "reasoning_text", "text": text})
        return text


class Call(Item):
    def __init__(self, tool: ClientTool, call_id: str | None) -> None:
        super().__init__()
        self._call = {"call_id": call_id, "name": tool.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace


class FunctionCall(Call):
    id_prefix, event = "fc", "response.function_call_arguments"

    def _item(self, text: str, status: str) -> Json:
        fields = {"id": self._id, "type": "function_call", "status": status}
        return {**fields, **self._call, "arguments": text}

    def _begin(self) -> None:
        self._set_frame()

    def _end(self, text: str) -> str:
        self._emit(f"{self.event}.done", name=self._call["name"], arguments=text)
        return text


class CustomCall(Call):
    """Its input is the string inside the arguments, decoded as it arrives."""

    id_prefix, event = "ctc", "response.custom_tool_call_input"
    _unread, _is_in_string = "", False

    def write(self, text: str) -> None:
        self._unread += text
        if not self._is_in_string:
            if not (opening := _BEFORE_INPUT.match(self._unread, 0, _LONGEST_BEFORE_INPUT)):
                return
            self._unread, self._is_in_string = self._unread[opening.end() :], True
        if found := _CHARACTERS.match(self._unread):
            self._unread = self._unread[found.end() :]
            self._send(json.loads(f'"{found[0]}"', strict=False))

    def _item(self, text: str, status: str) -> Json:
        fields = {"id": self._id, "type": "custom_tool_call", "status": status}
        return {**fields, **self._call, "input": text}

    def _end(self, text: str) -> str:
        if not self._is_in_string:
            self._send(_lone_string(self._unread))
        elif not self._unread.startswith('"'):  # It was cut off in an escape, or holds a bad one.
            self._send(self._unread.rstrip().removesuffix("}").rstrip().removesuffix('"'))
        self._emit(f"{self.event}.done", input=(text := "".join(self.texts)))
        return text

    def _send(self, text: str) -> None:
        if text:
            self.texts.append(text)
            self._emit(f"{self.event}.delta", delta=text)


class SearchCall(Call):
    """Its arguments are an object, so they have no deltas."""

    id_prefix = "ts"

    def _item(self, text: str, status: str) -> Json:
        fields = {"id": self._id, "type": "tool_search_call", "status": status}
        call = {"call_id": self._call["call_id"], "execution": "client"}
        return {**fields, **call, "arguments": _parsed(text) or {}}


CALLS: dict[str, type[Call]] = {
    "function": FunctionCall,
    "custom": CustomCall,
    "tool_search": SearchCall,
}


def _parsed(arguments: str) -> Json | None:
    try:
        value = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _lone_string(arguments: str) -> str:
    """The model gave the input another name or place. The tool gets all if that is not clear."""
    parsed = _parsed(arguments)
    if parsed is None:
        return arguments
    match [parsed[CUSTOM_ARGUMENT]] if CUSTOM_ARGUMENT in parsed else list(parsed.values()):
        case []:
            return ""
        case [str(text)]:
            return text
    return arguments
