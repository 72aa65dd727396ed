"""Turns what a request demands of the reply into a constraint, with room for reasoning first."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from tokenway_pipeline.model.formats import harmony
from tokenway_pipeline.model.formats.constraints.call_schema import calls_schema
from tokenway_pipeline.model.formats.constraints.grammar import (
    ConstraintError,
    Ebnf,
    FreeText,
    Json,
    Node,
    OneOf,
    Regex,
    Repeat,
    Until,
    structural_tag,
)
from tokenway_pipeline.model.formats.constraints.lark import lark_grammar
from tokenway_pipeline.model.formats.constraints.native_calls import (
    calls_or,
    exact_arguments,
    harmony_turn,
    json_arguments,
    optional_calls,
    prose_with_calls,
)
from tokenway_pipeline.model.formats.families import REASONING_FORMATS, TOOL_FORMATS
from tokenway_pipeline.model.formats.layout import ReasoningFormat, ToolFormat
from tokenway_pipeline.model.formats.opening import Opening, Phase, read_opening
from tokenway_pipeline.model.formats.tools import Schema, Tool
from tokenway_pipeline.ports.engine import ConstraintKind

_NEWLINES = Repeat(("\n", Repeat("\n", once=True)), once=True)


@dataclass(frozen=True, slots=True)
class GrammarEngine:
    library: Literal["xgrammar", "llguidance"] = "xgrammar"
    # Whether the worker can hold a grammar back until the think block closes.
    defers: bool = False
    # The tokenizer's added tokens that llguidance never matches as text, with their ids.
    special_tokens: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ReplyConstraint:
    kind: ConstraintKind
    text: str
    # Whether the worker must hold it back until the think block closes.
    require_reasoning: bool
    # The format in which calls will come, if any can. It is the same for every worker.
    tool_format: ToolFormat | None
    # Where calls are optional: from the reply's text so far, the constraint for the rest of it.
    # That is None once a call may have begun, since an engine starts a grammar at its beginning.
    after: "Callable[[str], ReplyConstraint | None] | None" = field(default=None, compare=False)


def constrain_calls(
    reasoning: ReasoningFormat | None,
    tool_format: ToolFormat | None,
    tools: Sequence[Tool],
    prompt_tail: str,
    engine: GrammarEngine,
    *,
    required: bool = False,
    name: str | None = None,
    parallel: bool = True,
    only_these: bool = False,
) -> ReplyConstraint | None:
    """The constraint for `tool_choice` auto, required or a `name`. None if none is needed.

    `only_these` says that the model knows of other tools too.
    """
    if name is not None:
        tools = [tool for tool in tools if tool.name == name]
        if not tools:
            raise ConstraintError(f"tool_choice names {name!r}, which is not among the tools")
        required, parallel = True, False
    if required and not tools:
        raise ConstraintError("tool_choice is 'required', but there are no tools")
    restricted = bool(tools) and (only_these or not parallel or any(tool.strict for tool in tools))
    if not required and not (restricted and tool_format is not None and tool_format.markers):
        return None
    opening = read_opening(reasoning, tool_format, prompt_tail)
    if opening.harmony:
        arguments = {
            tool.name: exact_arguments(tool) if required else json_arguments(tool) for tool in tools
        }
        turn = harmony_turn(opening.phase, None if required else FreeText({}), arguments)
        writer = _Writer(reasoning, TOOL_FORMATS["gpt-oss"], engine)
        after = None if required else partial(_rest_of_harmony, writer, arguments, prompt_tail)
        return replace(writer.write(turn), after=after)
    if required or tool_format is None:
        try:
            calls = _plain_calls(tools, parallel)
        except RecursionError:
            raise ConstraintError("a tool's parameters are nested too deeply") from None
        return _Writer(reasoning, TOOL_FORMATS["json"], engine).after_reasoning(opening, calls)
    reply = _OptionalCalls(_Writer(reasoning, tool_format, engine), tool_format, tools, parallel)
    return replace(reply.whole(opening), after=partial(reply.rest, opening))


def constrain_answer(
    reasoning: ReasoningFormat | None,
    tool_format: ToolFormat | None,
    prompt_tail: str,
    engine: GrammarEngine,
    kind: Literal["json_schema", "regex", "ebnf"],
    text: str,
    tools: Sequence[Tool] = (),
    *,
    parallel: bool = True,
) -> ReplyConstraint:
    """The constraint for `response_format`, `regex` or `ebnf`.

    Calls to `tools` may take the answer's place, except that `ebnf` leaves no room for them.
    """
    answer: Node
    if kind == "json_schema":
        answer = Json(_schema(text))
    else:
        answer = Regex(text) if kind == "regex" else Ebnf(text)
    opening = read_opening(reasoning, tool_format, prompt_tail)
    tools = () if kind == "ebnf" else tools
    if opening.harmony:
        calls = TOOL_FORMATS["gpt-oss"] if tools else None
        arguments = {tool.name: json_arguments(tool) for tool in tools}
        writer = _Writer(REASONING_FORMATS["gpt-oss"], calls, engine)
        return writer.write(harmony_turn(opening.phase, answer, arguments))
    if tools and tool_format is not None and tool_format.layouts:
        either = calls_or(answer, tool_format, tools, parallel=parallel)
        return _Writer(reasoning, tool_format, engine).after_reasoning(opening, either)
    return _Writer(reasoning, None, engine).after_reasoning(opening, answer)


def _plain_calls(tools: Sequence[Tool], parallel: bool) -> Node:
    """One call as plain JSON, or a list of them. A schema has no room for a pattern."""
    if not any(tool.pattern for tool in tools):
        return Json(calls_schema(tools, parallel=parallel))
    names = [json.dumps(tool.name, ensure_ascii=False) for tool in tools]
    call = OneOf(
        tuple(
            (f'{{"name": {name}, "arguments": ', exact_arguments(tool), "}")
            for name, tool in zip(names, tools, strict=True)
        )
    )
    return ("[", call, Repeat((", ", call)), "]") if parallel else call


def _space_before(marker: str) -> Node:
    """A marker that begins with a word needs a space after the header's last one."""
    return Repeat(" ", once=True) if marker[0].isalnum() else ""


def _schema(text: str) -> Schema:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError):
        raise ConstraintError("the JSON schema is not valid JSON") from None
    if not isinstance(schema, dict):
        raise ConstraintError("the JSON schema must be an object")
    return schema


@dataclass(frozen=True)
class _Writer:
    reasoning: ReasoningFormat | None
    tool_format: ToolFormat | None
    engine: GrammarEngine

    def after_reasoning(self, opening: Opening, answer: Node) -> ReplyConstraint:
        if self.reasoning is None or opening.phase is Phase.ANSWERING:
            return self.write(answer)
        thoughts = (Until(self.reasoning.close), _NEWLINES)
        if opening.phase is Phase.UNDECIDED:
            # A worker that waited for the block to close would never constrain a reply without one.
            block = (_NEWLINES, _space_before(self.reasoning.open), self.reasoning.open, thoughts)
            return self.write((Repeat(block, once=True), self.opened(answer)))
        if self.engine.defers:
            return self.write(answer, deferred=True)
        return self.write((thoughts, self.opened(answer)))

    def opened(self, answer: Node) -> Node:
        """The model may put its usual marker before the answer."""
        marker = self.reasoning and self.reasoning.answer_open
        return (_space_before(marker), Repeat(marker, once=True), answer) if marker else answer

    def write(self, node: Node, *, deferred: bool = False) -> ReplyConstraint:
        kind, text = self._spell(node)
        return ReplyConstraint(kind, text, deferred, self.tool_format)

    def _spell(self, node: Node) -> tuple[ConstraintKind, str]:
        match node:
            case Json(schema):
                return "json_schema", json.dumps(schema, ensure_ascii=False)
            case Regex(pattern):
                return "regex", pattern
            case Ebnf(source):
                return "ebnf", source
            case _ if self.engine.library == "xgrammar":
                return "structural_tag", json.dumps(structural_tag(node), ensure_ascii=False)
            case _:
                # Engines hand `ebnf` to llguidance, which takes Lark there as well as GBNF.
                formats = (self.reasoning, self.tool_format)
                markers = [marker for entry in formats if entry for marker in entry.markers]
                return "ebnf", lark_grammar(node, self.engine.special_tokens, markers)


@dataclass(frozen=True)
class _OptionalCalls:
    """A reply in which the model may call tools, in its own format."""

    writer: _Writer
    tool_format: ToolFormat
    tools: Sequence[Tool]
    parallel: bool

    def whole(self, opening: Opening) -> ReplyConstraint:
        writer, reasoning = self.writer, self.writer.reasoning
        answer = optional_calls(self.tool_format, self.tools, parallel=self.parallel)
        if reasoning is not None and opening.phase is Phase.THINKING:
            # A thought may draft calls freely, if it closes. A call in one that does not is real,
            # and a worker that waited for the close would leave it unconstrained.
            return writer.write((Repeat((Until(reasoning.close), _NEWLINES), once=True), answer))
        return writer.after_reasoning(opening, answer)

    def rest(self, opening: Opening, text: str) -> ReplyConstraint | None:
        if not text.strip():
            return self.whole(opening)
        writer, reasoning = self.writer, self.writer.reasoning
        prose = prose_with_calls(self.tool_format, self.tools, parallel=self.parallel)
        answer = optional_calls(self.tool_format, self.tools, parallel=self.parallel)
        if reasoning is not None and opening.phase is not Phase.ANSWERING:
            if _ends_within(text, (reasoning.open, reasoning.close)):
                return None
            was_thinking = opening.phase is Phase.THINKING
            if was_thinking or text.lstrip().startswith(reasoning.open):
                if reasoning.close in text:
                    text = text.partition(reasoning.close)[2]
                elif was_thinking:
                    return None if self._may_be_calling(text, prose) else self.whole(opening)
                else:
                    return writer.write((Until(reasoning.close), _NEWLINES, writer.opened(answer)))
            text = text.lstrip().removeprefix(reasoning.answer_open or "")
        if not text.strip():
            return writer.write((_NEWLINES, writer.opened(answer)))
        return None if self._may_be_calling(text, prose) else writer.write(prose)

    def _may_be_calling(self, text: str, prose: FreeText) -> bool:
        form = self.tool_format
        if form.leading_openers and any(text.lstrip()[0] == each[0] for each in form.by_opener):
            return True
        return any(each in text for each in prose.triggers) or _ends_within(text, prose.triggers)


def _rest_of_harmony(
    writer: _Writer, arguments: Mapping[str, Node], prompt_tail: str, text: str
) -> ReplyConstraint | None:
    """Only inside the reasoning or the answer. Any other header may lead to a call."""
    message = (prompt_tail + text).rpartition(harmony.START)[2]
    header, in_body, body = message.partition(harmony.MESSAGE)
    phases = {harmony.REASONING_CHANNEL: Phase.THINKING, "final": Phase.ANSWERING}
    phase = phases.get(header.partition(harmony.CHANNEL)[2])
    if not (phase and in_body) or harmony.END in body or _ends_within(body, harmony.MARKERS):
        return None
    return writer.write(harmony_turn(phase, FreeText({}), arguments))


def _ends_within(text: str, markers: Iterable[str]) -> bool:
    return any(text.endswith(each[:cut]) for each in markers for cut in range(1, len(each)))
