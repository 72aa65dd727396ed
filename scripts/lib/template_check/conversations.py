"""Chat requests, as a client sends them."""

import json
from typing import Any

Json = dict[str, Any]

_TYPES = {
    "path": "string",
    "zip": "string",
    "count": "integer",
    "ratio": "number",
    "force": "boolean",
}
_PROPERTIES = {
    **{name: {"type": kind, "description": f"The <{name}>"} for name, kind in _TYPES.items()},
    "tags": {"description": "Étiquettes", "type": "array", "items": {"type": "string"}},
    "extra": {"type": "object", "properties": {}, "description": "Anything"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": properties},
        },
    }
    for name, description, properties in [
        ("write-file", "Writes a file", _PROPERTIES),
        ("now", "Tells the time", {}),
    ]
]
WRITE = (
    "write-file",
    {
        "path": '  a "b"\\n\n<é> & 😀\n',
        "zip": "01234",
        "count": -3,
        "ratio": 1.5e-7,
        "force": True,
        "tags": ["x", "y, z]"],
        "extra": {"a": {"b": [1, None, False]}},
    },
)
NOW: tuple[str, Json] = ("now", {})


def say(role: str, content: object, **fields: object) -> Json:
    return {"role": role, "content": content, **fields}


def calling(*calls: tuple[str, Json], content: str | None = None, **fields: object) -> Json:
    tool_calls = [
        {
            "id": f"call0000{index}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    return say("assistant", content, tool_calls=tool_calls, **fields)


def _result(index: int, content: object) -> Json:
    return say("tool", content, tool_call_id=f"call0000{index}")


def _parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


ASK = say("user", "Is <think> a tag? 日本語 & “quotes”")
_LOOP = [ASK, calling(WRITE, reasoning_content="A file is needed."), _result(0, '{"ok": true}')]
CONVERSATIONS: dict[str, Json] = {
    "one question": {"messages": [ASK]},
    "system": {"messages": [say("system", " Be brief.\n"), ASK]},
    "developer": {"messages": [say("developer", "Be brief."), ASK]},
    "turns": {"messages": [ASK, say("assistant", "Yes.", reasoning="It has brackets."), ASK]},
    "parts": {"messages": [say("system", _parts("Be", "brief")), say("user", _parts("a", "b"))]},
    "tools": {"messages": [say("system", "Use tools."), ASK], "tools": TOOLS},
    "bare tool": {"messages": [ASK], "tools": [{"type": "function", "function": {"name": "now"}}]},
    "call and result": {"messages": _LOOP, "tools": TOOLS},
    "after a tool loop": {"messages": [*_LOOP, say("assistant", "Done."), ASK], "tools": TOOLS},
    "text and reasoning with a call": {
        "messages": [ASK, calling(NOW, content="Wait.", reasoning="Hm."), _result(0, _parts("9"))],
        "tools": TOOLS,
    },
    "two calls": {
        "messages": [ASK, calling(NOW, WRITE), _result(0, "noon"), _result(1, "written")],
        "tools": TOOLS,
    },
    "thinking off": {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}},
    "thinking on": {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": True}},
    "effort": {"messages": [ASK], "chat_template_kwargs": {"reasoning_effort": "high"}},
    "continued": {"messages": [ASK, say("assistant", "It is ")], "continue_final_message": True},
}
