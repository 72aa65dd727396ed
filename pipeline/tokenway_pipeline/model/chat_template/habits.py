"""Learns in which form a template wants its messages, by rendering a few small chats."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2.nodes

from tokenway_pipeline.errors import FieldError

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None], str]

_CALL_ID = "probe0001"  # Mistral's templates take only nine letters and digits.
_ARGUMENTS = {"probe_key": "probe_value"}
_BARE_TOOL = {"name": "probe_tool"}
_TOOL = {**_BARE_TOOL, "description": "", "parameters": {"type": "object", "properties": {}}}
_RARE_FIELDS = ("function_call", "refusal", "audio")
_USER = {"role": "user", "content": "question"}


@dataclass(frozen=True, slots=True)
class Habits:
    knows_developer: bool
    roles_with_parts: frozenset[str]  # whose content it can read as a list
    wants_arguments_as_text: bool
    shows_calls: bool
    shows_names: bool  # of the speakers
    reads_reasoning: bool
    unread_fields: tuple[str, ...]  # of the rarer ones in an assistant's message
    # Whether a message with calls may have content or reasoning, but not both.
    takes_one_text_with_calls: bool
    # Whether it fails on a tool with no description or no parameters.
    needs_tool_details: bool


def observe_habits(tree: jinja2.nodes.Template, render: Render) -> Habits:
    def attempt(messages: list[Json], tool: Json | None = _TOOL) -> str:
        try:
            return render(messages, [{"type": "function", "function": tool}] if tool else None)
        except FieldError:
            return ""

    def reads_parts(role: str, before: list[Json], after: list[Json], **fields: str) -> bool:
        as_text, as_parts = (
            attempt([*before, {"role": role, "content": content, **fields}, *after], None)
            for content in ("probe_text", [{"type": "text", "text": "probe_text"}])
        )
        return "probe_text" in as_text and as_parts == as_text

    words = {node.attr for node in tree.find_all(jinja2.nodes.Getattr)}
    words.update(n.value for n in tree.find_all(jinja2.nodes.Const) if isinstance(n.value, str))
    with_object = attempt(_calling(_ARGUMENTS))
    with_text = attempt(_calling(json.dumps(_ARGUMENTS)))
    garbles_object = "probe_value" not in with_object or repr(_ARGUMENTS) in with_object
    as_text = garbles_object and "probe_value" in with_text
    arguments = json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS
    shows_calls = "probe_value" in with_object + with_text
    reads = {
        "system": reads_parts("system", [], [_USER]),
        "developer": reads_parts("developer", [], [_USER]),
        "user": reads_parts("user", [], []),
        "assistant": reads_parts("assistant", [_USER], [_USER]),
        "tool": reads_parts("tool", _calling(arguments)[:-1], [], tool_call_id=_CALL_ID),
    }
    return Habits(
        knows_developer="developer" in words,
        roles_with_parts=frozenset(role for role in reads if reads[role]),
        wants_arguments_as_text=as_text,
        shows_calls=shows_calls,
        shows_names="probe_name" in attempt([{**_USER, "name": "probe_name"}], None),
        reads_reasoning=not words.isdisjoint({"reasoning_content", "thinking", "reasoning"}),
        unread_fields=tuple(name for name in _RARE_FIELDS if name not in words),
        takes_one_text_with_calls=shows_calls
        and not attempt(_calling(arguments, content="a", thinking="b", reasoning_content="b")),
        needs_tool_details=bool(attempt([_USER])) and not attempt([_USER], _BARE_TOOL),
    )


def _calling(arguments: object, **texts: str) -> list[Json]:
    call = {"id": _CALL_ID, "type": "function", "function": {**_BARE_TOOL, "arguments": arguments}}
    return [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": [call], **texts},
        {"role": "tool", "content": "result", "tool_call_id": _CALL_ID},
    ]
