"""Reads which tools a request offers, and whether it demands a call."""

from dataclasses import dataclass
from typing import Any

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.formats import Tool
from tokenway_pipeline.preparation.conversation import Conversation


@dataclass(frozen=True, slots=True)
class Offer:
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
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(chat.tools):
        tool = _read_tool(entry, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise FieldError(f"tools[{index}].function.name", f"{tool.name[:80]!r} is given twice")
    offered = tuple(tools.values())
    match chat.tool_choice:
        case "none":
            return _NO_TOOLS
        case "auto":
            return Offer(offered) if offered else _NO_TOOLS
        case "required" if offered:
            return Offer(offered, required=True)
        case "required":
            raise FieldError("tool_choice", "is 'required', but there are no tools")
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in tools:
                raise FieldError(
                    "tool_choice", f"names {name[:80]!r}, which is not among the tools"
                )
            return Offer(offered, required=True, name=name)
        case {"type": "allowed_tools", **choice}:
            return _read_allowed(choice.get("allowed_tools"), tools)
    named = '{"type": "function", "function": {"name": "…"}}'
    cause = f"must be none, auto, required, of type allowed_tools, or like {named}"
    raise FieldError("tool_choice", cause, code="unsupported_parameter")


def _read_allowed(allowed: object, tools: dict[str, Tool]) -> Offer:
    field, names = "tool_choice.allowed_tools", set()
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
    return Offer(offered, required=mode == "required", is_partial=0 < len(names) < len(tools))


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
