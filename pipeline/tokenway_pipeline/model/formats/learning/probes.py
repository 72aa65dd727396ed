"""Renders small turns with known words in them, and checks that they parse back."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.formats.layout import ReasoningFormat, ToolFormat, kimi_call_id
from tokenway_pipeline.model.formats.parsed_output import (
    CallArguments,
    CallStart,
    Content,
    Reasoning,
)
from tokenway_pipeline.model.formats.parser import OutputParser
from tokenway_pipeline.model.formats.tools import Tool

Json = dict[str, Any]
Call = tuple[str, Json]

PREFIX = "probe"  # of every known word
QUESTION, RESULT = "probe_question", "probe_result"
THOUGHT, ANSWER = "probe_thought", "probe_answer"
NAMES = ("probe_first", "probe_second")
KEYS = ("probe_a", "probe_b")  # In the order in which a template that sorts them leaves them.
VALUES = ("probe_x", "probe_y")
ARGUMENTS: Json = dict(zip(KEYS, VALUES, strict=True))
IDS = ("probe0001", "probe0002")  # Mistral's templates take only nine letters and digits.

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]")
_ATOM = re.compile(rf"{TAG.pattern}|</?[^<>\s=]*|\w+|.", re.DOTALL)
_TYPES = {**dict.fromkeys(KEYS, "string"), "probe_count": "integer", "probe_list": "array"}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A value"} for key, kind in _TYPES.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": n, "description": "A tool", "parameters": _SCHEMA}}
    for n in NAMES
]
_TYPED_CALL: Call = (NAMES[0], {KEYS[0]: "12 and more", "probe_count": 3, "probe_list": ["a", "b"]})
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# A prompt that goes on for longer than this after the question adds instructions of its own.
_LONGEST_HEADER = 200


@dataclass(frozen=True, slots=True)
class Turn:
    """What the model was given, and what it wrote up to its stop token."""

    prompt: str
    output: str


@dataclass(frozen=True, slots=True)
class Parsed:
    reasoning: str
    content: str
    calls: list[Call] | None  # None if one is broken


class Probes:
    def __init__(self, template: ChatTemplate, stop_tokens: Collection[str] = ()) -> None:
        self.source = template.source
        self._template = template
        self._switches = [name for name in _THINKING_SWITCHES if name in template.variables]
        self.stops = list(stop_tokens)
        self._turns: dict[str, Turn | None] = {}
        self.ids_hold_names = False
        self.prompt = self._render([], prompts=True) or ""
        plain = self._render([self._message((), "", ANSWER)])
        self.ending = (plain or "").partition(ANSWER)[2]  # of a plain turn
        self.stops += self._stop_token()
        called = self._render([self._message([(NAMES[0], ARGUMENTS)], "", "")]) or ""
        called = called.rpartition(QUESTION)[2]
        self.writes_calls = VALUES[0] in called
        self.ids_hold_names = IDS[0] in called and NAMES[0] not in called

    def turn(self, calls: Sequence[Call] = (), thought: str = "", answer: str = "") -> Turn | None:
        """None if the template refuses it."""
        key = repr((calls, thought, answer))
        if key not in self._turns:
            self._turns[key] = self.split(self._render([self._message(calls, thought, answer)]))
        return self._turns[key]

    def prompt_without_thinking(self) -> str:
        return self._render([], prompts=True, thinks=False) or ""

    def prompt_after_result(self) -> str:
        result = {"role": "tool", "content": RESULT, "tool_call_id": IDS[0], "name": NAMES[0]}
        history = [self._message([(NAMES[0], ARGUMENTS)], "", ""), result]
        return (self._render(history, prompts=True) or "").partition(RESULT)[2]

    def split(self, whole: str | None, prompt: str = "") -> Turn | None:
        """Finds the assistant's own text in a chat of the question and one turn."""
        if whole is None or QUESTION not in whole:
            return None
        header = (prompt or self.prompt).rpartition(QUESTION)[2]
        before, _, text = whole.rpartition(QUESTION)
        stops, tags = self.stops, TAG.findall(header)
        if text.startswith(header):
            shared = header
        elif len(header) > _LONGEST_HEADER and tags and tags[-1] in text:
            shared = text.partition(tags[-1])[0] + tags[-1]
            stops = [*stops, header.partition(tags[0])[2][: _LONGEST_HEADER // 2]]
        else:  # A finished turn can lack the think block that the prompt opens.
            shared = "".join(shared_start(atoms(header), atoms(text)))
        output = text.removeprefix(shared)
        if output.startswith(THOUGHT) and not TAG.search(header.removeprefix(shared)):
            shared = header  # Only the prompt has the words that open a thought.
        last_word = max(0, output.rfind(PREFIX))
        ends = [at for stop in stops if (at := output.find(stop, last_word)) >= 0]
        return Turn(before + QUESTION + shared, output[: min(ends, default=len(output))])

    def reasoning_fault(self, reasoning: ReasoningFormat | None) -> str | None:
        """What goes wrong with the template's own thought and answer, if anything."""
        for turn in (self.turn((), THOUGHT, ANSWER), self.turn([_TYPED_CALL], THOUGHT)):
            if turn is None:
                continue
            parsed = parse_turn(turn, reasoning, None, ())
            if THOUGHT in turn.output and parsed.reasoning != THOUGHT:
                return f"its thought is not found in {turn.output[:120]!r}"
            text = parsed.content if THOUGHT in turn.output else parsed.reasoning + parsed.content
            if ANSWER in turn.output and text != ANSWER:
                return f"its answer comes out as {text[:120]!r}"
        return None

    def call_fault(self, reasoning: ReasoningFormat | None, calls: ToolFormat | None) -> str | None:
        """What goes wrong with the template's own calls, if anything."""
        tools = [Tool(name, _SCHEMA) for name in NAMES]
        for written, thought in (([_TYPED_CALL], THOUGHT), ([_TYPED_CALL, (NAMES[1], {})], "")):
            turn = self.turn(written, thought) if self.writes_calls else None
            if turn is None:
                continue
            parsed = parse_turn(turn, reasoning, calls, tools)
            if parsed.calls != [call for call in written if call[0] in turn.output]:
                return f"its call is not found in {turn.output[:120]!r}"
            if left := parsed.content or parsed.reasoning.removeprefix(thought):
                return f"its call leaves {left[:120]!r} as text"
        return None

    def _stop_token(self) -> list[str]:
        """The marker that ends a plain turn, unless the tokenizer has named it."""
        if any(stop in self.ending for stop in self.stops):
            return []
        header = self.prompt.rpartition(QUESTION)[2]
        if TAG.search(header) and self.ending.endswith(header):  # It always prompts for a turn.
            return TAG.findall(header)[:1]
        return TAG.findall(self.ending)[-1:] or self.ending.split()[:1]

    def _message(self, calls: Sequence[Call], thought: str, answer: str) -> Json:
        habits = self._template.habits
        blank = None if habits.wants_null_beside_calls else ""
        message: Json = {"role": "assistant", "content": answer or blank}
        for number, (name, arguments) in enumerate(calls):
            as_text = habits.wants_arguments_as_text
            function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
            call_id = kimi_call_id(name, number) if self.ids_hold_names else IDS[number]
            call = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        if thought and habits.wants_reasoning_as_part:
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": answer}]
            return message | {"content": parts}
        return message | dict.fromkeys(_THOUGHT_FIELDS if thought else (), thought)

    def _render(
        self, messages: list[Json], *, prompts: bool = False, thinks: bool = True
    ) -> str | None:
        variables = {**dict.fromkeys(self._switches, thinks), "add_generation_prompt": prompts}
        try:
            question = {"role": "user", "content": QUESTION}
            return self._template.render([question, *messages], _TOOLS, variables)
        except FieldError:
            return None


def parse_turn(
    turn: Turn,
    reasoning: ReasoningFormat | None,
    calls: ToolFormat | None,
    tools: Sequence[Tool],
    *,
    by_character: bool = False,
) -> Parsed:
    parser = OutputParser(reasoning, calls, tools, turn.prompt)
    chunks = turn.output if by_character else [turn.output]
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish()
    thought = "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)).strip()
    content = "".join(piece.text for piece in pieces if isinstance(piece, Content)).strip()
    # A turn may end with a stop token of its own. It cannot be one that closes an element.
    last = atoms(content)[-1] if content else ""
    if TAG.fullmatch(last) and last[1] != "/" and turn.output.rstrip().endswith(last):
        content = content.removesuffix(last).strip()
    names = [piece.name for piece in pieces if isinstance(piece, CallStart)]
    if names and not parser.calls_complete:
        return Parsed(thought, content, None)
    arguments = [""] * len(names)
    for piece in pieces:
        if isinstance(piece, CallArguments):
            arguments[piece.index] += piece.text
    return Parsed(thought, content, list(zip(names, map(json.loads, arguments), strict=True)))


def atoms(text: str) -> list[str]:
    """Tags, words and single characters. Markers that begin alike differ in their first atom."""
    return _ATOM.findall(text)


def shared_start(one: Sequence[str], other: Sequence[str]) -> list[str]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def markup_parts(text: str) -> list[str]:
    """Splits at whitespace, which is kept, and between tags."""
    return [part for part in re.split(r"(\s+)|(?<=[>\]])(?=<[^\]]|\[/?[A-Z])", text) if part]
