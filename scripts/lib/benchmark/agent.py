"""An agent's conversation, in which each request repeats the tools and all earlier turns."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lib.benchmark.exchange import Ask
from lib.benchmark.traffic import Flow, Prompts

TEMPLATE = Path(__file__).with_suffix(".jinja")
_TOOLS = 20
_SYSTEM_CHARACTERS = 15_000
# Together, what a turn adds.
_REMARK_CHARACTERS, _ARGUMENT_CHARACTERS, _RESULT_CHARACTERS = 300, 200, 1500
_PARAMETERS = {"query": "string", "limit": "integer", "path": "string", "recursive": "boolean"}


@dataclass(frozen=True, slots=True)
class AgentAsk(Ask):
    chat: tuple[dict[str, Any], ...] = ()

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.chat)


@dataclass(frozen=True, slots=True)
class AgentFlow(Flow):
    """`ask` makes the task. No two sessions share any text, not even that of their tools."""

    def session(self, prompts: Prompts) -> list[Ask]:
        task = self.ask(prompts, self.output_tokens)
        system = {"role": "system", "content": prompts.text(_SYSTEM_CHARACTERS)}
        tools = tuple(_tool(prompts, number) for number in range(_TOOLS))
        asks = [
            AgentAsk(task.prompt, task.output_tokens, tools=tools, chat=(system, *task.messages))
        ]
        for turn in range(1, self.turns):
            asks.append(replace(asks[-1], chat=asks[-1].chat + _step(prompts, turn)))
        return list(asks)


def _tool(prompts: Prompts, number: int) -> dict[str, Any]:
    properties = {
        name: {"type": kind, "description": prompts.text(60)} for name, kind in _PARAMETERS.items()
    }
    function = {
        "name": f"tool_{number}",
        "description": prompts.text(200),
        "parameters": {"type": "object", "properties": properties, "required": ["query"]},
    }
    return {"type": "function", "function": function}


def _step(prompts: Prompts, turn: int) -> tuple[dict[str, Any], ...]:
    """The assistant's call, and its result."""
    arguments = json.dumps({"query": prompts.text(_ARGUMENT_CHARACTERS), "limit": turn})
    function = {"name": f"tool_{turn % _TOOLS}", "arguments": arguments}
    call = {"id": f"call_{turn}", "type": "function", "function": function}
    return (
        {"role": "assistant", "content": prompts.text(_REMARK_CHARACTERS), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": prompts.text(_RESULT_CHARACTERS)},
    )
