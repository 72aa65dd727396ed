"""Learns in which form a template wants each message, by rendering a few small chats."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tokenway_pipeline.base.errors import FieldError

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None], str]

CALL_ID_LENGTH = 9  # Mistral's templates take no other.
REASONING_KEYS = ("reasoning_content", "thinking")
BLANK_DETAILS: Json = {"description": "", "parameters": {"type": "object", "properties": {}}}
PROBE_NAME = "probe_tool"
PROBE_USER = {"role": "user", "content": "question"}

_CALL_ID = "probe0001"
_ARGUMENTS = {"probe_key": "probe_value"}
_SCHEMAS = (
    {"type": "object", "properties": {"a": {"$ref": "#"}, "b": {"type": ["object", "null"]}}},
    {"anyOf": [{"type": "object"}]},
)
_NAMELESS = {"role": "tool", "content": "result", "tool_call_id": "probe0002"}
_RARE_FIELDS = ("function_call", "refusal", "audio")
_RARE_REASONING_KEYS = ("reasoning", "thought", "tool_plan")
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class Habits:
    knows_developer: bool
    roles_with_parts: frozenset[str]  # whose content it can read as a list
    needs_parts: bool  # It cannot read a user's content as a string.
    shows_names: bool  # of the speakers
    unread_fields: tuple[str, ...]  # of the rarer ones in an assistant's message
    blank_reply: str  # the least content that it takes from the assistant
    refused_markup: re.Pattern[str] | None  # in an assistant's text

    shows_calls: bool
    wants_arguments_as_text: bool
    wants_null_beside_calls: bool  # as the content
    refuses_content_with_calls: bool
    needs_short_call_ids: bool
    needs_call_ids: bool
    needs_result_names: bool

    reads_reasoning: bool
    reasoning_keys: tuple[str, ...]
    wants_reasoning_as_part: bool
    # Whether a message with calls may have content or reasoning, but not both.
    takes_one_text_with_calls: bool

    needs_tool_list: bool  # It fails where `tools` is null.
    needs_tool_details: bool  # It fails on a tool with no description or no parameters.
    prints_schemas: bool  # whole, as JSON


def probe_tools(**details: Any) -> list[Json]:
    return [{"type": "function", "function": {"name": PROBE_NAME, **details}}]


def observe_habits(render: Render, words: set[str], sought_texts: Collection[str]) -> Habits:
    tools = probe_tools(**BLANK_DETAILS)

    def attempt(messages: list[Json], tools: list[Json] | None = tools) -> str:
        try:
            return render(messages, tools)
        except FieldError:
            return ""

    def calling(arguments: object, call_id: str | None = _CALL_ID, **texts: object) -> list[Json]:
        call: Json = {"type": "function", "function": {"name": PROBE_NAME, "arguments": arguments}}
        result = {"role": "tool", "content": "result", "name": PROBE_NAME}
        if call_id:
            call["id"] = result["tool_call_id"] = call_id
        reply = {"role": "assistant", "content": no_content, "tool_calls": [call], **texts}
        return [PROBE_USER, reply, result]

    def replying(content: object, **fields: object) -> list[Json]:
        return [PROBE_USER, {"role": "assistant", "content": content, **fields}]

    def saying(role: str, content: object) -> str:
        message = {"role": role, "content": content}
        if role == "tool":
            *before, result = calling(arguments)
            return attempt([*before, result | message], no_tools)
        before = [PROBE_USER] if role == "assistant" else []
        return attempt([*before, message, *([] if role == "user" else [PROBE_USER])], no_tools)

    def reads_parts(role: str) -> bool:
        as_text = saying(role, "probe_text")
        if "probe_text" not in as_text or saying(role, _parts("probe_text")) != as_text:
            return False
        two = saying(role, _parts("probe_text", "probe_more"))
        return "probe_text" in two and "probe_more" in two

    def shows_reasoning(*keys: str) -> bool:
        fields: Json = dict.fromkeys(keys, "probe_text")
        chats = (calling(arguments, **fields), replying("a", **fields))
        return any("probe_text" in attempt(chat) for chat in chats)

    def prints(schema: object) -> bool:
        prompt = attempt([PROBE_USER], probe_tools(description="", parameters=schema))
        return "".join(json.dumps(schema).split()) in "".join(prompt.split())

    needs_tool_list = not attempt([PROBE_USER], None) and bool(attempt([PROBE_USER], []))
    no_tools: list[Json] | None = [] if needs_tool_list else None

    no_content: str | None
    for no_content in ("", None):  # noqa: B007 (`calling` reads it)
        with_object, with_text = (attempt(calling(a)) for a in (_ARGUMENTS, json.dumps(_ARGUMENTS)))
        if shows_calls := "probe_value" in with_object + with_text:
            break
    else:
        no_content = ""
    garbles_object = "probe_value" not in with_object or repr(_ARGUMENTS) in with_object
    as_text = garbles_object and "probe_value" in with_text
    arguments = json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS

    keys: tuple[str, ...] = REASONING_KEYS
    if not shows_reasoning(*keys):
        keys += tuple(key for key in _RARE_REASONING_KEYS if key in words)
    thought = [{"type": "thinking", "thinking": "probe_text"}, *_parts("a")]
    as_part = attempt(replying(thought))
    takes_replies = bool(saying("assistant", "a"))
    refused = [mark for mark in sought_texts if not saying("assistant", f"a{mark}b")]
    return Habits(
        knows_developer="developer" in words,
        roles_with_parts=frozenset(filter(reads_parts, _ROLES)),
        needs_parts="probe_text" not in saying("user", "probe_text")
        and "probe_text" in saying("user", _parts("probe_text")),
        shows_names="probe_name" in attempt([{**PROBE_USER, "name": "probe_name"}], no_tools),
        unread_fields=tuple(name for name in _RARE_FIELDS if name not in words),
        blank_reply=" " if takes_replies and not saying("assistant", "") else "",
        refused_markup=re.compile("|".join(map(re.escape, refused)))
        if refused and takes_replies
        else None,
        shows_calls=shows_calls,
        wants_arguments_as_text=as_text,
        wants_null_beside_calls=no_content is None,
        refuses_content_with_calls=shows_calls and not attempt(calling(arguments, content="a")),
        needs_short_call_ids=shows_calls and not attempt(calling(arguments, "call_" + "0" * 24)),
        needs_call_ids=shows_calls and not attempt(calling(arguments, None)),
        needs_result_names=shows_calls and not attempt([*calling(arguments)[:-1], _NAMELESS]),
        reads_reasoning=not words.isdisjoint({*REASONING_KEYS, *_RARE_REASONING_KEYS}),
        reasoning_keys=keys,
        wants_reasoning_as_part="probe_text" in as_part
        and "'probe_text'" not in as_part
        and '"probe_text"' not in as_part
        and not shows_reasoning(*keys),
        takes_one_text_with_calls=shows_calls
        and not attempt(calling(arguments, content="a", thinking="b", reasoning_content="b")),
        needs_tool_list=needs_tool_list,
        needs_tool_details=bool(attempt([PROBE_USER])) and not attempt([PROBE_USER], probe_tools()),
        prints_schemas=all(map(prints, _SCHEMAS)),
    )


def _parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]
