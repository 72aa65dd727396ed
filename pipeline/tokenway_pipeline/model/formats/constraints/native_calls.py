"""The grammar of calls in the model's own format, and of the answer around them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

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
from tokenway_pipeline.model.formats.harmony import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    REASONING_CHANNEL,
    START,
    STOP_TOKENS,
    TOOL_NAMESPACE,
)
from tokenway_pipeline.model.formats.layout import (
    ElementArguments,
    JsonEnvelope,
    Layout,
    LiteralArguments,
    Maybe,
    Slot,
    Step,
    TaggedArguments,
    ToolFormat,
)
from tokenway_pipeline.model.formats.opening import Phase
from tokenway_pipeline.model.formats.tools import Tool

_SLOTS = {Slot.COUNTER: Regex("[0-9]{1,6}"), Slot.ID: Regex("[0-9A-Za-z]{9}")}
_ANY_OBJECT = Json({"type": "object", "additionalProperties": True})
_NEXT_HEADER = START + "assistant"
# A header inside a message would open another one, which the grammar does not cover.
_REST_OF_MESSAGE = (Until(END, without=(START, CHANNEL, MESSAGE, *STOP_TOKENS)), _NEXT_HEADER)


def prose_with_calls(tool_format: ToolFormat, tools: Sequence[Tool], *, parallel: bool) -> FreeText:
    runs = [_Run(layout, tools, parallel) for layout in tool_format.layouts]
    openers = tool_format.prose_openers
    triggers: dict[str, Node] = {}
    for opener in openers:
        if opener == "[":
            # One character is common in prose, so only a tool's name after it forces a call.
            run = _Run(tool_format.by_opener[opener], tools, parallel)
            triggers |= {run.lead + tool.name + "(": run.after_parenthesis(tool) for tool in tools}
        elif not any(opener != other and opener.startswith(other) for other in openers):
            triggers[opener] = OneOf(tuple(run.after(opener) for run in runs if opener in run.lead))
    return FreeText(triggers)


def optional_calls(tool_format: ToolFormat, tools: Sequence[Tool], *, parallel: bool) -> Node:
    text = prose_with_calls(tool_format, tools, parallel=parallel)
    if not tool_format.leading_openers:
        return text
    first_characters = re.escape("".join(opener[0] for opener in tool_format.by_opener))
    prose = (Regex(rf"[^ \t\r\n{first_characters}]"), text)
    return calls_or(prose, tool_format, tools, parallel=parallel)


def calls_or(
    other: Node, tool_format: ToolFormat, tools: Sequence[Tool], *, parallel: bool
) -> Node:
    """An answer that is calls from its first character, or else `other`."""
    runs = [_Run(layout, tools, parallel) for layout in tool_format.layouts]
    return OneOf((*((run.lead, run.after(run.lead)) for run in runs), other))


def json_arguments(tool: Tool) -> Node:
    return exact_arguments(tool) if tool.strict else _ANY_OBJECT


def exact_arguments(tool: Tool) -> Node:
    return Regex(tool.pattern) if tool.pattern else Json(arguments_schema(tool))


def harmony_turn(phase: Phase, answer: Node | None, arguments: Mapping[str, Node]) -> Node:
    """Reasoning, then the answer or one call, each under its header. A call ends the turn."""
    if phase is Phase.ANSWERING and answer is not None:
        return answer
    endings: list[Node] = [] if answer is None else [(f"{CHANNEL}final{MESSAGE}", answer)]
    if arguments:
        calls = tuple(
            (f"{name} {CONSTRAIN}json{MESSAGE}", body) for name, body in arguments.items()
        )
        endings.append(
            (
                _optional_message("commentary"),
                f"{CHANNEL}commentary to={TOOL_NAMESPACE}",
                OneOf(calls),
            )
        )
    before = _optional_message(REASONING_CHANNEL) if phase is Phase.UNDECIDED else _REST_OF_MESSAGE
    return (before, OneOf(tuple(endings)))


def _optional_message(channel: str) -> Node:
    return Repeat((CHANNEL + channel + MESSAGE, _REST_OF_MESSAGE), once=True)


class _Run:
    """A layout's calls, cut in two at the tool's name, where they begin to differ."""

    def __init__(self, layout: Layout, tools: Sequence[Tool], parallel: bool) -> None:
        self._layout = layout
        head, self._tail = layout.head, layout.tail
        if isinstance(keys := layout.arguments, JsonEnvelope):
            number = (f'"{keys.counter_key}": "', Slot.COUNTER, '", ') if keys.counter_key else ()
            name = (f'"{keys.name_key}": "', Slot.NAME, f'", "{keys.arguments_key}": ')
            head, self._tail = (*head, "{", *number, *name), ("}", *layout.tail)
        before_name = replace(layout, head=head).before_name
        varied = head[next(at for at, step in enumerate(head) if isinstance(step, Slot)) :]
        cut = varied.index(Slot.NAME)
        self._call = (
            tuple(_step(step, "") for step in varied[:cut]),
            OneOf(tuple(self._from_name(varied[cut:], tool) for tool in tools)),
        )
        more = Repeat((layout.separator, before_name, self._call)) if parallel else ""
        self._rest = (more, layout.end)
        self.lead = "".join(layout.start) + before_name

    def after(self, opener: str) -> Node:
        return (self.lead.partition(opener)[2], self._call, self._rest)

    def after_parenthesis(self, tool: Tool) -> Node:
        return (self._body(tool), self._rest)

    def _from_name(self, head: Sequence[Step], tool: Tool) -> Node:
        in_json = isinstance(self._layout.arguments, JsonEnvelope)
        name = json.dumps(tool.name, ensure_ascii=False)[1:-1] if in_json else tool.name
        return (*(_step(step, name) for step in head), self._body(tool))

    def _body(self, tool: Tool) -> Node:
        """A schema can be enforced only on JSON. Without one, the model keeps its own syntax."""
        match self._layout.arguments:
            case TaggedArguments(first, knows_json=False) | ElementArguments(first):
                pass
            case LiteralArguments(keywords=False):
                first = "{"
            case _:
                first = ""
        if tool.strict or not first or not self._tail:
            return (json_arguments(tool), self._tail)
        close, rest = self._tail[0], self._tail[1:]
        if self._layout.head[-1] is Slot.NAME:  # Free text right after it would lengthen the name.
            return (OneOf(((first, Until(close)), close)), rest)
        return (Until(close), rest)


def _step(step: Step, name: str) -> Node:
    if isinstance(step, Maybe):
        return Repeat((step.literal, _SLOTS[step.slot] if step.slot else ""), once=True)
    return step if isinstance(step, str) else _SLOTS.get(step, name)
