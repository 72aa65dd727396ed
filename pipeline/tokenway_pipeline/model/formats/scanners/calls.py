"""Reads a run of tool calls as its layout describes it."""

import re
from collections.abc import Mapping, Sequence

from tokenway_pipeline.model.formats.call_ids import is_mistral_call_id
from tokenway_pipeline.model.formats.layout import (
    JsonEnvelope,
    Layout,
    LiteralArguments,
    Maybe,
    Slot,
    Step,
    TaggedArguments,
)
from tokenway_pipeline.model.formats.scanners.cursor import Scan
from tokenway_pipeline.model.formats.scanners.envelope import read_envelope
from tokenway_pipeline.model.formats.scanners.json_text import copy_json
from tokenway_pipeline.model.formats.scanners.literals import LiteralReader
from tokenway_pipeline.model.formats.scanners.tagged import TaggedReader
from tokenway_pipeline.model.formats.scanners.transcript import PendingCall, Transcript
from tokenway_pipeline.model.formats.tools import Tool

_SLOT_TEXT = {Slot.COUNTER: re.compile("[0-9]*"), Slot.ID: re.compile("[0-9A-Za-z]*")}


class CallReader:
    def __init__(self, transcript: Transcript, tools: Mapping[str, Tool]) -> None:
        self._transcript = transcript
        self._cursor = transcript.cursor
        self._tools = tools

    def read(self, layout: Layout) -> Scan[None]:
        """Stops at the first thing that is no call, and leaves what it read of that unsettled."""
        cursor = self._cursor
        for literal in layout.start:
            # The run may be entered at a later opener, or the model may have left its start out.
            if not (yield from cursor.take_spaced(literal.strip())) and literal != layout.start[0]:
                return
        while (yield from self._read_call(layout)):
            yield from self._skip_markup(layout.tail)
            yield from cursor.take_spaced(layout.separator.strip())
            if (yield from self._skip_markup(layout.end)):
                return

    def _skip_markup(self, literals: Sequence[str]) -> Scan[bool]:
        """Closing markup is optional: the call is whole without it."""
        found = False
        for literal in literals:
            if (yield from self._cursor.take_spaced(literal.strip())):
                self._cursor.settle()
                found = True
        return found

    def _read_call(self, layout: Layout) -> Scan[bool]:
        call = PendingCall(self._transcript)
        for step in layout.head:
            if not (yield from self._read_step(step, call)):
                return False
        yield from self._cursor.skip_space()
        if (yield from self._read_arguments(layout, call)):
            call.complete()
        return call.started

    def _read_step(self, step: Step, call: PendingCall) -> Scan[bool]:
        cursor = self._cursor
        if isinstance(step, str):
            return (yield from cursor.take_spaced(step.strip())) is not None
        if isinstance(step, Maybe):
            if (yield from cursor.take_spaced(step.literal.strip())) and step.slot:
                return (yield from self._read_step(step.slot, call))
            return True
        if step is Slot.NAME:
            call.name = (yield from cursor.take_spaced(*self._tools)) or ""
            return bool(call.name)
        text = yield from cursor.take_run(_SLOT_TEXT[step])
        if step is Slot.ID and is_mistral_call_id(text):
            call.id = text
        return bool(text)

    def _read_arguments(self, layout: Layout, call: PendingCall) -> Scan[bool]:
        cursor, syntax = self._cursor, layout.arguments
        if isinstance(syntax, JsonEnvelope):
            return (yield from read_envelope(cursor, call, self._tools))
        tool = self._tools[call.name]
        closers = tuple(literal.strip() for literal in layout.tail)
        braced = (yield from cursor.look()) == "{"
        if isinstance(syntax, LiteralArguments) and braced != syntax.keywords:
            reader = LiteralReader(cursor, call.write, syntax.quotes, tool.types_of)
            return (yield from reader.read_container() if braced else reader.read_keywords())
        # Every format takes a JSON object, since that is what a strict tool's grammar forces.
        if braced:
            return (yield from copy_json(cursor, call.write))
        if isinstance(syntax, TaggedArguments):
            return (yield from TaggedReader(cursor, call.write, syntax, closers).read(tool))
        if (yield from cursor.peek(closers)):
            call.write("{}")
        return call.started
