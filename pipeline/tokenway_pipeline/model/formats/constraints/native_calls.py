"""The grammar of an answer that is free, until the model begins a call in its own format."""

import json
import re
from collections.abc import Sequence

from tokenway_pipeline.model.formats.constraints.call_schema import arguments_schema
from tokenway_pipeline.model.formats.constraints.grammar import (
    FreeText,
    Json,
    Node,
    OneOf,
    Regex,
    Repeat,
    Until,
)
from tokenway_pipeline.model.formats.layout import (
    JsonEnvelope,
    Layout,
    LiteralArguments,
    Maybe,
    Slot,
    Step,
    TaggedArguments,
    ToolFormat,
)
from tokenway_pipeline.model.formats.tools import Tool

_SLOTS = {Slot.COUNTER: Regex("[0-9]{1,6}"), Slot.ID: Regex("[0-9A-Za-z]{9}")}
_ANY_OBJECT = Json({"type": "object", "additionalProperties": True})


def optional_calls(tool_format: ToolFormat, tools: Sequence[Tool], *, parallel: bool) -> Node:
    runs = [_Run(layout, tools, parallel) for layout in tool_format.layouts]
    openers = tool_format.prose_openers
    triggers: dict[str, Node] = {}
    for opener in openers:
        if len(opener) == 1:
            # One character is common in prose, so only a tool's name after it forces a call.
            run = _Run(tool_format.by_opener[opener], tools, parallel)
            triggers |= {run.lead + tool.name + "(": run.after_parenthesis(tool) for tool in tools}
        elif not any(opener != other and opener.startswith(other) for other in openers):
            triggers[opener] = OneOf(tuple(run.after(opener) for run in runs if opener in run.lead))
    if not tool_format.leading_openers:
        return FreeText(triggers)
    first_characters = re.escape("".join(opener[0] for opener in tool_format.by_opener))
    prose = (Regex(rf"[^ \t\r\n{first_characters}]"), FreeText(triggers))
    return calls_or(prose, tool_format, tools, parallel=parallel)


def calls_or(
    other: Node, tool_format: ToolFormat, tools: Sequence[Tool], *, parallel: bool
) -> Node:
    """An answer that is calls from its first character, or else `other`."""
    runs = [_Run(layout, tools, parallel) for layout in tool_format.layouts]
    return OneOf((*((run.lead, run.after(run.lead)) for run in runs), other))


def json_arguments(tool: Tool) -> Json:
    return Json(arguments_schema(tool)) if tool.strict else _ANY_OBJECT


class _Run:
    """A layout's calls, cut in two at the tool's name, where they begin to differ."""

    def __init__(self, layout: Layout, tools: Sequence[Tool], parallel: bool) -> None:
        self._layout = layout
        head, self._tail = layout.head, layout.tail
        if isinstance(layout.arguments, JsonEnvelope):
            head = (*head, '{"name": "', Slot.NAME, f'", "{layout.arguments.arguments_key}": ')
            self._tail = ("}", *layout.tail)
        cut = head.index(Slot.NAME)
        before_name = "".join(_spelling(step) for step in head[:cut])
        self._after_name = tuple(_step(step) for step in head[cut + 1 :])
        self._call = OneOf(tuple((self._name(t), self._after_name, self._body(t)) for t in tools))
        more = Repeat((layout.separator, before_name, self._call)) if parallel else ""
        self._rest = (more, layout.end)
        self.lead = "".join(layout.start) + before_name

    def after(self, opener: str) -> Node:
        return (self.lead.partition(opener)[2], self._call, self._rest)

    def after_parenthesis(self, tool: Tool) -> Node:
        return (self._body(tool), self._rest)

    def _name(self, tool: Tool) -> str:
        in_json = isinstance(self._layout.arguments, JsonEnvelope)
        return json.dumps(tool.name, ensure_ascii=False)[1:-1] if in_json else tool.name

    def _body(self, tool: Tool) -> Node:
        """A schema can be enforced only on JSON. Without one, the model keeps its own syntax."""
        match self._layout.arguments:
            case TaggedArguments(knows_json=False) | LiteralArguments(keywords=False) if (
                not tool.strict
            ):
                return (Until(self._tail[0]), self._tail[1:])
            case _:
                return (json_arguments(tool), self._tail)


def _spelling(step: Step) -> str:
    assert not isinstance(step, Slot), "the name is the first slot of a head"
    return step if isinstance(step, str) else step.literal


def _step(step: Step) -> Node:
    if isinstance(step, Maybe):
        return Repeat((step.literal, _SLOTS[step.slot] if step.slot else ""), once=True)
    return step if isinstance(step, str) else _SLOTS[step]
