"""Reads which tools a request offers, and whether it demands a call."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from tokenway_pipeline.base.allowance import spend
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.sized_cache import SizedCache
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.chat_template.tool_forms import ShownTools
from tokenway_pipeline.model.formats import ReplyConstraint, Tool
from tokenway_pipeline.preparation.conversation import Conversation

_TRIAL_MICROSECONDS = 1000  # A new tool may have to be tried out in the template.
KEPT_JSON_BYTES = 2 << 20
_LEAST_JSON_BYTES = 1024  # What is kept for a list has some size, however short the list is.


class ToolList:
    """A request's tools, and what follows from them. An agent sends the same ones in each turn."""

    __slots__ = ("_entries", "_shown", "by_name", "last_constraint")

    def __init__(self, entries: list[dict[str, Any]]) -> None:
        self._entries = entries
        self._shown: WeakKeyDictionary[ChatTemplate, ShownTools] = WeakKeyDictionary()
        # With all else that it was made from.
        self.last_constraint: tuple[object, ReplyConstraint | None] = (None, None)
        self.by_name: dict[str, Tool] = {}
        for index, entry in enumerate(entries):
            tool = _read_tool(entry, f"tools[{index}]")
            if self.by_name.setdefault(tool.name, tool) is not tool:
                cause = f"{tool.name[:80]!r} is given twice"
                raise FieldError(f"tools[{index}].function.name", cause)

    def shown_by(self, template: ChatTemplate) -> ShownTools:
        if "tools" not in template.variables:
            return ShownTools(self._entries, ())
        if (shown := self._shown.get(template)) is None:
            spend(len(self._entries) * _TRIAL_MICROSECONDS)
            shown = self._shown[template] = template.tool_forms.of_all(self._entries)
        return shown


_NO_LIST = ToolList([])
_kept_lists: SizedCache[bytes, ToolList] = SizedCache(KEPT_JSON_BYTES)


@dataclass(frozen=True, slots=True)
class Offer:
    listed: ToolList = _NO_LIST
    tools: tuple[Tool, ...] = ()  # empty where `tool_choice` is none
    required: bool = False
    name: str | None = None  # of the one tool that must be called
    is_partial: bool = False  # whether the prompt shows other tools, which must not be called


_NO_TOOLS = Offer()
_OPTIONAL_FIELDS: dict[str, tuple[type, str]] = {
    "description": (str, "a string"),
    "parameters": (dict, "a JSON schema, as an object"),
    "strict": (bool, "true or false"),
}


def read_offer(chat: Conversation) -> Offer:
    listed = _read_list(chat.tools) if chat.tools else _NO_LIST
    offered = tuple(listed.by_name.values())
    match chat.tool_choice:
        case "none":
            return _NO_TOOLS
        case "auto":
            return Offer(listed, offered) if offered else _NO_TOOLS
        case "required" if offered:
            return Offer(listed, offered, required=True)
        case "required":
            raise FieldError("tool_choice", "is 'required', but there are no tools")
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in listed.by_name:
                raise FieldError(
                    "tool_choice", f"names {name[:80]!r}, which is not among the tools"
                )
            return Offer(listed, offered, required=True, name=name)
        case {"type": "allowed_tools", **choice}:
            return _read_allowed(choice.get("allowed_tools"), listed)
    named = '{"type": "function", "function": {"name": "…"}}'
    cause = f"must be none, auto, required, of type allowed_tools, or like {named}"
    raise FieldError("tool_choice", cause, code="unsupported_parameter")


def _read_list(entries: list[dict[str, Any]]) -> ToolList:
    """Found by their JSON, since `==` overlooks the order of keys, and takes `true` for 1."""
    text = msgspec.json.encode(entries)
    if (listed := _kept_lists.get(text)) is None:
        listed = ToolList(msgspec.json.decode(text))
        _kept_lists.put(text, listed, max(len(text), _LEAST_JSON_BYTES))
    return listed


def _read_allowed(allowed: object, listed: ToolList) -> Offer:
    field, names, tools = "tool_choice.allowed_tools", set(), listed.by_name
    if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
        raise FieldError(field, 'must be like {"mode": "auto", "tools": […]}')
    if (mode := allowed.get("mode") or "auto") not in ("auto", "required"):
        raise FieldError(f"{field}.mode", "must be auto or required")
    for index, entry in enumerate(allowed["tools"]):
        match entry:
            case {"function": {"name": str(name)}} if name in tools:
                names.add(name)
            case _:
                cause = 'must name one of the tools, like {"type": "function", "function": {…}}'
                raise FieldError(f"{field}.tools[{index}]", cause)
    if not names and mode == "required":
        raise FieldError(f"{field}.tools", "is empty, but the mode demands a call")
    offered = tuple(tool for name, tool in tools.items() if name in names)
    is_partial = 0 < len(names) < len(tools)
    return Offer(listed, offered, required=mode == "required", is_partial=is_partial)


def _read_tool(entry: dict[str, Any], field: str) -> Tool:
    if entry.get("type", "function") != "function":
        raise FieldError(f"{field}.type", "must be function", code="unsupported_parameter")
    function = entry.get("function")
    if not isinstance(function, dict):
        raise FieldError(f"{field}.function", "must be an object")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise FieldError(f"{field}.function.name", "must be a string, and not empty")
    for key, (kind, in_words) in _OPTIONAL_FIELDS.items():
        if function.get(key) is not None and not isinstance(function[key], kind):
            raise FieldError(f"{field}.function.{key}", f"must be {in_words}")
    return Tool(function["name"], function.get("parameters"), bool(function.get("strict")))
