"""Reads a run of tool calls as its layout describes it."""

import re
from collections.abc import Mapping, Sequence

from tokenway_pipeline.model.formats.cursor import Cursor, Scan
from tokenway_pipeline.model.formats.layout import (
    ElementArguments,
    JsonEnvelope,
    Layout,
    LiteralArguments,
    Maybe,
    Slot,
    Step,
    TaggedArguments,
    is_mistral_call_id,
)
from tokenway_pipeline.model.formats.parsed_output import PendingCall, Transcript
from tokenway_pipeline.model.formats.scanners.literals import (
    LiteralReader,
    mend_arguments,
)
from tokenway_pipeline.model.formats.scanners.tagged import TaggedReader, read_elements
from tokenway_pipeline.model.formats.scanners.values import escape_surrogates
from tokenway_pipeline.model.formats.tools import Tool

_SLOT_TEXT = {Slot.COUNTER: re.compile("[0-9]*"), Slot.ID: re.compile("[0-9A-Za-z_-]*")}
_NAME_CHARACTERS = re.compile(r"[\w./-]*")
_NAME = re.compile(r"[^\W\d][\w./:-]*")
_SPARE_BRACES = re.compile(r"[\s}]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_LABEL_KEYS = ("id", "type")


class CallReader:
    """Where the calls are `sure`, having their whole wrapper, they may name any tool."""

    def __init__(
        self, transcript: Transcript, tools: Mapping[str, Tool], layout: Layout, *, sure: bool
    ) -> None:
        self._transcript = transcript
        self._cursor = transcript.cursor
        self._tools = tools
        self._layout = layout
        self._sure = sure
        self._ends = (*layout.closers, *layout.openers)
        self._call = PendingCall(transcript)

    def read(self) -> Scan[None]:
        """Stops at the first thing that is no call, and leaves what it read of that unsettled."""
        cursor, layout = self._cursor, self._layout
        calls_before = self._transcript.calls_started
        if (yield from self._read_start()):
            while (yield from self._read_call()):
                yield from self._skip_markup(layout.tail)
                yield from cursor.take_spaced(layout.separator.strip())
                if (yield from self._skip_markup(layout.end)):
                    break
        # The output ran out inside markup, which is no text for the client.
        is_markup = self._sure or self._transcript.calls_started > calls_before
        if cursor.cut_off and is_markup and (self._call.started or not self._call.early):
            cursor.drop_rest()

    def begins(self) -> Scan[bool]:
        """Whether a call begins here. It writes nothing, and settles nothing."""
        if not (yield from self._read_start()) or not (yield from self._read_head()):
            return False
        match self._layout.arguments:
            case TaggedArguments(first) | ElementArguments(first):
                return bool((yield from self._cursor.peek(("{", first, *self._layout.closers))))
            case LiteralArguments(keywords=True):
                return True
        return bool((yield from self._cursor.peek(("{", *self._layout.closers))))

    def _read_start(self) -> Scan[bool]:
        start = self._layout.start
        for literal in start:
            # The run may be entered at a later opener, or the model may have left its start out.
            if not (yield from self._cursor.take_spaced(literal.strip())) and literal != start[0]:
                return False
        return True

    def _skip_markup(self, literals: Sequence[str]) -> Scan[bool]:
        """Closing markup is optional: the call is whole without it."""
        cursor, found = self._cursor, False
        for literal in map(str.strip, literals):
            braces = "" if literal.startswith("}") else (yield from cursor.take_run(_SPARE_BRACES))
            if (yield from cursor.take_spaced(literal)):
                cursor.settle()
                found = True
            else:
                cursor.unread(braces)
        return found

    def _read_call(self) -> Scan[bool]:
        call = self._call = PendingCall(self._transcript)
        if not (yield from self._read_head()):
            return False
        whole = yield from self._read_arguments()
        if call.started and not whole:
            braced = not isinstance(self._layout.arguments, TaggedArguments | ElementArguments)
            whole = yield from mend_arguments(self._cursor, call, self._ends, braced=braced)
        if call.started and whole:
            call.complete()
        return call.started

    def _read_head(self) -> Scan[bool]:
        before: Step = self._layout.separator
        for step in self._layout.head:
            if not (yield from self._read_step(step, before)):
                return False
            before = step
        yield from self._cursor.skip_space()
        return True

    def _read_step(self, step: Step, before: Step) -> Scan[bool]:
        cursor = self._cursor
        if isinstance(step, str):
            return (yield from cursor.take_spaced(step.strip())) is not None
        if isinstance(step, Maybe):
            if (yield from cursor.take_spaced(step.literal.strip())) and step.slot:
                return (yield from self._read_step(step.slot, step))
            return True
        if step is Slot.NAME:
            return (
                yield from self._read_name(spaced=isinstance(before, str) and before[-1:].isspace())
            )
        yield from cursor.skip_space()
        text = yield from cursor.take_run(_SLOT_TEXT[step])
        if step is Slot.ID and is_mistral_call_id(text):
            self._call.id = text
        return bool(text)

    def _read_name(self, *, spaced: bool) -> Scan[bool]:
        cursor, call = self._cursor, self._call
        space = yield from cursor.skip_space()
        name = (yield from cursor.take(*self._tools)) or ""
        # In "between <tool_call> and </tool_call>", the word is no name.
        if self._sure and (spaced or not space):
            name += yield from cursor.take_run(_NAME_CHARACTERS)
        if call.name not in ("", name):  # Some formats give the name twice.
            return False
        call.name = name
        return self._may_call(name)

    def _may_call(self, name: str) -> bool:
        return name in self._tools or (self._sure and bool(_NAME.fullmatch(name)))

    def _read_arguments(self) -> Scan[bool]:
        cursor, call, layout = self._cursor, self._call, self._layout
        syntax = layout.arguments
        if isinstance(syntax, JsonEnvelope):
            return (yield from self._read_envelope(syntax))
        tool = self._tools.get(call.name) or Tool(call.name)
        braced = (yield from cursor.look()) == "{"
        if isinstance(syntax, LiteralArguments) and braced != syntax.keywords:
            reader = LiteralReader(cursor, call, self._ends, syntax, tool.types_of)
            return (yield from reader.read_container() if braced else reader.read_keywords())
        # Every format takes a JSON object, since that is what a strict tool's grammar forces.
        if braced:
            return (yield from LiteralReader(cursor, call, self._ends).read_container())
        if isinstance(syntax, TaggedArguments):
            next_calls = tuple(layout.before_name + name for name in self._tools)
            tagged = TaggedReader(cursor, call, syntax, layout.closers, next_calls)
            return (yield from tagged.read(tool.shape))
        if isinstance(syntax, ElementArguments):
            return (
                yield from read_elements(cursor, call, syntax.prefix, layout.closers, tool.shape)
            )
        if (yield from cursor.peek(layout.closers)):
            call.write("{}")
        return call.started

    def _read_envelope(self, keys: JsonEnvelope) -> Scan[bool]:
        """True once the arguments are whole. Any other key shows early that this is plain JSON."""
        cursor, call = self._cursor, self._call
        if not (yield from cursor.take("{")):
            return False
        reader = LiteralReader(cursor, call, self._ends)
        argument_keys = (keys.arguments_key, *_ARGUMENT_KEYS)
        labels = (*_LABEL_KEYS, keys.counter_key) if keys.counter_key else _LABEL_KEYS
        while True:
            key = yield from _read_key(cursor, keys.name_key, *argument_keys, *labels)
            if key in argument_keys and not call.early:
                if not (yield from self._read_inner_arguments(reader)):
                    return False
            elif key == keys.name_key and not call.name:
                name = yield from reader.read_text()
                if name is None or not self._may_call(name):
                    return False
                call.name = name
                if call.early:
                    call.write("".join(call.early))
            elif key not in labels or not (yield from self._read_label(reader, key)):
                return False
            if call.started:
                yield from self._skip_labels(reader, labels)
                return True
            after = yield from cursor.take_spaced(",", "}")
            if after == "}" and call.name:
                call.write("{}")
            if after != ",":
                return call.started

    def _read_inner_arguments(self, reader: LiteralReader) -> Scan[bool]:
        cursor, call = self._cursor, self._call
        if (yield from cursor.look()) == "{":
            return (yield from reader.read_container())
        if (yield from cursor.take("null")):
            call.write("{}")
            return True
        # Some models encode the object as a string, as OpenAI's API does.
        text = yield from reader.read_text()
        if text is None or not text.lstrip().startswith("{"):
            return False
        text = escape_surrogates(text).strip()
        # A first reading, into a call with no name, writes nothing and shows whether it holds.
        for target in (PendingCall(self._transcript), call):
            inner = Cursor()
            inner.extend(text)
            inner.ended = True
            whole = yield from LiteralReader(inner, target, ()).read_container()
            if not whole or inner.position < len(text):
                call.open("", "{")
                call.unparsed.append(text)
                call.close()
                break
        return True

    def _read_label(self, reader: LiteralReader, key: str | None) -> Scan[bool]:
        label = yield from reader.read_text()
        if label is None:
            return bool((yield from self._cursor.take_run(_SLOT_TEXT[Slot.COUNTER])))
        if key == "id" and is_mistral_call_id(label) and not self._call.started:
            self._call.id = label
        return True

    def _skip_labels(self, reader: LiteralReader, labels: tuple[str, ...]) -> Scan[None]:
        cursor = self._cursor
        while (after := (yield from cursor.take_spaced(",", "}"))) == ",":
            if key := (yield from _read_key(cursor, *labels)):
                if not (yield from self._read_label(reader, key)):
                    return
                cursor.settle()
            elif (yield from cursor.look()) != "}":
                return
        if after:
            cursor.settle()


def _read_key(cursor: Cursor, *keys: str) -> Scan[str | None]:
    key = yield from cursor.take_spaced(*(mark + key + mark for key in keys for mark in "\"'"))
    if key is None or not (yield from cursor.take_spaced(":")):
        return None
    yield from cursor.skip_space()
    return key[1:-1]
