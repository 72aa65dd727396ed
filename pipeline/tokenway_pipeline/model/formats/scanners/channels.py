"""Reads a Harmony reply: messages whose headers name a channel and perhaps a tool."""

import re
from collections.abc import Container

from tokenway_pipeline.model.formats import harmony
from tokenway_pipeline.model.formats.opening import Opening, Phase
from tokenway_pipeline.model.formats.pieces import Content, Reasoning
from tokenway_pipeline.model.formats.scanners.cursor import Cursor, Scan, markers
from tokenway_pipeline.model.formats.scanners.json_text import copy_json
from tokenway_pipeline.model.formats.scanners.transcript import PendingCall, Transcript

_RECIPIENT = "to="
_FIELDS = (harmony.START, harmony.CHANNEL, harmony.CONSTRAIN, _RECIPIENT)
_CONTENT_TYPES = ("json", "code")
_WORD = re.compile(r"[^\s<]*")
# A header also ends the message before it, if the model forgot to.
_BODY_ENDS = markers(*harmony.ENDINGS, harmony.START, harmony.CHANNEL)


def read_channels(transcript: Transcript, opening: Opening, names: Container[str]) -> Scan[None]:
    cursor = transcript.cursor
    transcript.begin_verbatim(Reasoning if opening.phase is Phase.THINKING else Content)
    if opening.phase is Phase.UNDECIDED:
        yield from _open_message(transcript, names)
    while marker := (yield from transcript.copy_prose(_BODY_ENDS)):
        if marker in harmony.ENDINGS:
            cursor.advance(len(marker))
            cursor.settle()
            transcript.begin_verbatim(Content)
        yield from _open_message(transcript, names)


def _open_message(transcript: Transcript, names: Container[str]) -> Scan[None]:
    """A header that is broken, or addressed to no known tool, is left to become prose."""
    cursor = transcript.cursor
    header = yield from _read_header(cursor)
    if header is None:
        return
    thinking = header.get(harmony.CHANNEL) == harmony.REASONING_CHANNEL
    transcript.begin_verbatim(Reasoning if thinking else Content)
    if _RECIPIENT not in header:
        cursor.settle()
        return
    call = PendingCall(transcript)
    call.name = header[_RECIPIENT].removeprefix(harmony.TOOL_NAMESPACE)
    if call.name not in names:
        return
    yield from cursor.skip_space()
    if (yield from cursor.peek(harmony.ENDINGS)):
        call.write("{}")
        call.complete()
    elif (yield from cursor.look()) == "{" and (yield from copy_json(cursor, call.write)):
        call.complete()


def _read_header(cursor: Cursor) -> Scan[dict[str, str] | None]:
    fields: dict[str, str] = {}
    while True:
        types = _CONTENT_TYPES if fields else ()
        found = yield from cursor.take_spaced(harmony.MESSAGE, *_FIELDS, *types)
        if found is None:
            return None
        if found == harmony.MESSAGE:
            return fields
        if found in _FIELDS:
            yield from cursor.skip_space()
            fields[found] = yield from cursor.take_run(_WORD)
