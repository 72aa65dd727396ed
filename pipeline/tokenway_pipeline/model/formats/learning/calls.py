"""Learns the layout of tool calls: the syntax of the arguments, and the markup around them."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from tokenway_pipeline.model.formats.layout import (
    PYTHON_QUOTES,
    Arguments,
    ElementArguments,
    JsonArguments,
    JsonEnvelope,
    Layout,
    LiteralArguments,
    Quote,
    ReasoningFormat,
    Slot,
    TaggedArguments,
    ToolFormat,
    kimi_call_id,
    openai_call_id,
)
from tokenway_pipeline.model.formats.learning.probes import (
    ANSWER,
    ARGUMENTS,
    IDS,
    KEYS,
    NAMES,
    PREFIX,
    TAG,
    VALUES,
    Call,
    Probes,
    atoms,
    markup_parts,
    shared_start,
)
from tokenway_pipeline.model.formats.learning.thoughts import LEARNED, without_thought
from tokenway_pipeline.model.formats.tools import Types

# Private-use characters stand for the parts of a call that vary.
_NAME, _ID, _COUNTER, _ARGUMENTS = "\ue000\ue001\ue002\ue003"
_SLOTS = {_NAME: Slot.NAME, _ID: Slot.ID, _COUNTER: Slot.COUNTER}
_AROUND_SLOT = re.compile(f"([{''.join(_SLOTS)}])")
_BRACKETS_AT_ENDS = re.compile(r'([\s\]}),]*)(.*?)([\s\[{(]*"?)', re.DOTALL)
_A, _B = KEYS
_X, _Y = VALUES
_JSON = re.compile(rf'\{{\s*"{_A}"\s*:\s*"{_X}"\s*,\s*"{_B}"\s*:\s*"{_Y}"\s*\}}')
_KEYWORDS = re.compile(rf"""(?<=\()\s*{_A}\s*=\s*(["']){_X}\1\s*,\s*{_B}\s*=\s*\1{_Y}\1\s*(?=\))""")
_LITERAL = re.compile(rf"\{{\s*'?{_A}'?\s*:\s*(\S+?){_X}(\S+?)\s*,\s*'?{_B}'?\s*:\s*\1{_Y}\2\s*\}}")
_ELEMENTS = re.compile(rf"<{_A}>{_X}(\S+?)</{_A}>\1<{_B}>{_Y}\1</{_B}>")
_BETWEEN = re.compile(rf"{_A}(.+?){_X}(.+?){_B}\1{_Y}", re.DOTALL)
_SAMPLE_OF_TYPE = {
    "string": _X,
    "integer": 7,
    "number": 0.5,
    "boolean": True,
    "null": None,
    "array": [7],
    "object": {_B: 7},
}

# The syntax, and the text with `_ARGUMENTS` in place of each call's arguments.
_Found = tuple[Arguments, str]


def learn_calls(probes: Probes, reasoning: ReasoningFormat | None) -> ToolFormat | None:
    learner = _Learner(probes, reasoning)
    calls = [(name, ARGUMENTS) for name in NAMES]
    text = learner.written(calls) or learner.written(calls[:1])
    found = (
        _envelopes(text)
        or _json(text)
        or learner.literals(text)
        or _elements(text)
        or learner.tagged(text)
    )
    layout = found and _layout(*found, shows_prose=learner.shows_prose)
    if not layout:
        return None
    call_id = kimi_call_id if probes.ids_hold_names else openai_call_id
    return ToolFormat(LEARNED, (layout,), "\n", call_id)


class _Learner:
    def __init__(self, probes: Probes, reasoning: ReasoningFormat | None) -> None:
        self._probes = probes
        self._reasoning = reasoning or ReasoningFormat("", "", "")
        turn = probes.turn([(NAMES[0], ARGUMENTS)], answer=ANSWER)
        self.shows_prose = turn is not None and ANSWER in turn.output

    def written(self, calls: Sequence[Call]) -> str:
        """The calls alone, without the markup of an empty thought or answer."""
        turn = self._probes.turn(calls)
        if turn is None or PREFIX not in turn.output:
            return ""
        at, reasoning = turn.output.index(PREFIX), self._reasoning
        text = without_thought(turn.output[:at], reasoning) + turn.output[at:]
        for marker in filter(None, (reasoning.answer_open, *reasoning.answer_ends)):
            text = text.replace(marker, "")
        return text.strip()

    def literals(self, text: str) -> _Found | None:
        if found := _KEYWORDS.search(text):
            is_raw = "a\\b" in self._with_value("a\\b")
            syntax = LiteralArguments(PYTHON_QUOTES, True, found[1] if is_raw else None)
            return syntax, text.replace(found[0], _ARGUMENTS)
        if not (found := _LITERAL.search(text)):
            return None
        own = (Quote(found[1], found[2], has_escapes=False), Quote('"', '"'))
        quotes = PYTHON_QUOTES if found[1] in "\"'" else own
        return LiteralArguments(quotes), text.replace(found[0], _ARGUMENTS)

    def tagged(self, text: str) -> _Found | None:
        found = _BETWEEN.search(text)
        if found is None or not found[1].strip():
            return None
        # A call with arguments parts ways with one without where the first key's tag begins.
        before = markup_parts(text[: found.start()])
        head = shared_start(before, markup_parts(self.written([(NAMES[0], {})])))
        key_open = "".join(before[len(head) :]).rpartition(NAMES[0])[2].lstrip()
        value_close = found[2].removesuffix(key_open).rstrip()
        if not key_open or not found[2].endswith(key_open) or not value_close:
            return None
        key_close = (
            atoms(found[1].strip())[0] if found[1].strip()[0] in '<>["' else found[1].strip()
        )
        value_open = found[1].strip().removeprefix(key_close).strip()
        syntax = TaggedArguments(
            key_open=key_open,
            key_close=key_close,
            value_close=value_close.strip(),
            value_opens=self._value_opens(value_open) if value_open else {},
            padding="\n" if found[1].endswith("\n") and value_close.startswith("\n") else "",
            quote=self._quote(found[1], value_close),
        )
        return syntax, text.replace(key_open + found[0] + value_close, _ARGUMENTS)

    def _value_opens(self, for_string: str) -> dict[str, Types | None]:
        """A tag may state its value's type, in a word that changes with the value."""
        words = "".join(r"\w+" if a.isalpha() else re.escape(a) for a in atoms(for_string))
        stated: dict[str, set[str]] = {}
        for kind, value in _SAMPLE_OF_TYPE.items():
            if found := re.search(words, self._with_value(value).partition(_A)[2]):
                stated.setdefault(found[0], set()).add(kind)
        if len(stated) < 2:
            return {for_string: None}
        return {opener: frozenset(kinds) for opener, kinds in stated.items()}

    def _quote(self, before: str, after: str) -> Quote | None:
        value = "<probe_&\n>"
        marks = "(.+)".join(map(re.escape, (_A + before, value, after)))
        found = re.search(marks, self._with_value(value))
        return found and Quote(found[1], found[2], has_escapes=False)

    def _with_value(self, value: object) -> str:
        return self.written([(NAMES[0], {_A: value})])


def _envelopes(text: str) -> _Found | None:
    syntax = None
    for start in reversed([at for at, character in enumerate(text) if character == "{"]):
        try:
            members, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            continue
        names = [key for key, value in members.items() if value in NAMES]
        holders = [
            key for key, value in members.items() if value in (ARGUMENTS, json.dumps(ARGUMENTS))
        ]
        if names and holders:
            others = [key for key in members if key not in (*names, *holders, "id", "type")]
            syntax = JsonEnvelope(holders[0], names[0], others[0] if others else None)
            text = text[:start] + _ARGUMENTS + text[end:]
    return (syntax, text) if syntax else None


def _json(text: str) -> _Found | None:
    return (JsonArguments(), _JSON.sub(_ARGUMENTS, text)) if _JSON.search(text) else None


def _elements(text: str) -> _Found | None:
    found = _ELEMENTS.search(text)
    return found and (ElementArguments(found[1]), text.replace(found[1] + found[0], _ARGUMENTS))


def _layout(syntax: Arguments, text: str, *, shows_prose: bool) -> Layout | None:
    """Markup that stands by both calls belongs to each, and the rest to the run."""
    for words, slot in ((NAMES, _NAME), (IDS, _ID)):
        text = re.sub("|".join(words), slot, text)
    text = re.sub(r"(?<![\w<])\d+(?![\w>])", _COUNTER, text)
    first, *between, last = text.split(_ARGUMENTS) if _ARGUMENTS in text else (PREFIX, "")
    if PREFIX in first + last or (_NAME in first) == isinstance(syntax, JsonEnvelope):
        return None
    before, after = _parts(first, syntax), _parts(last, syntax)
    head, tail, separator = before, _as_many_markers(after, before), []
    if between:
        # Markers that are no tags can be told apart only by seeing them alone.
        gap = between[0].removesuffix(first)
        middle = _parts(gap, syntax) + (before if gap != between[0] else [])
        head = shared_start(before[::-1], middle[::-1])[::-1]
        while head and head[0].isspace():
            head = head[1:]
        middle = middle[: len(middle) - len(head)]
        tail = shared_start(middle, after)
        while tail and tail[-1].isspace():
            tail.pop()
        separator = middle[len(tail) :]
    start = before[: len(before) - len(head)]
    layout = Layout(
        start=_literals(start),
        head=tuple(_steps(head)),
        arguments=syntax,
        tail=_literals(tail),
        separator="".join(separator),
        end=_literals(_as_many_markers(after[len(tail) :], start)),
    )
    if any(slot in literal for slot in _SLOTS for literal in layout.literals()):
        return None
    return _with_openers(layout, before[0] if before else "{", shows_prose=shows_prose)


def _with_openers(layout: Layout, first: str, *, shows_prose: bool) -> Layout | None:
    if first in _SLOTS:
        return None
    if first in ("{", "["):
        is_python = isinstance(layout.arguments, LiteralArguments)
        return replace(layout, bare_openers=(first,), leading=not is_python)
    if first[0].isascii() and first[0].isalnum() and not TAG.search(first):
        return replace(layout, bare_openers=(first,), leading=not shows_prose)
    return replace(layout, openers=(first,))


def _parts(text: str, syntax: Arguments) -> list[str]:
    """Slots, markers, whitespace, and each bracket of a list or a call that holds the slots."""
    prefix = syntax.prefix if isinstance(syntax, ElementArguments) else None
    parts: list[str] = []
    for segment in _AROUND_SLOT.split(text):
        if prefix:
            parts += filter(None, re.split(rf"(\s+)|(?={re.escape(prefix)})", segment))
        elif found := _BRACKETS_AT_ENDS.fullmatch(segment):
            parts += (*found[1], *markup_parts(found[2]), *found[3])
    return parts


def _as_many_markers(closing: list[str], opening: list[str]) -> list[str]:
    """Any marker beyond those that the opening ones need is the turn's stop token."""
    allowed = sum(len(part.strip()) > 1 for part in opening)
    markers = [at for at, part in enumerate(closing) if len(part.strip()) > 1]
    return closing[: markers[allowed]] if len(markers) > allowed else closing


def _steps(parts: Sequence[str]) -> list[str | Slot]:
    """Whitespace joins the literal before it, or else the one after."""
    steps: list[str | Slot] = []
    for part in parts:
        last = steps[-1] if steps else None
        if isinstance(last, str) and part not in _SLOTS and (part.isspace() or last.isspace()):
            steps[-1] = last + part
        else:
            steps.append(_SLOTS.get(part, part))
    return steps


def _literals(parts: Sequence[str]) -> tuple[str, ...]:
    """A slot stays as its character: only a head can hold one, so the layout is then refused."""
    characters = {slot: character for character, slot in _SLOTS.items()}
    steps = (characters[step] if isinstance(step, Slot) else step for step in _steps(parts))
    return tuple(step for step in steps if not step.isspace())
