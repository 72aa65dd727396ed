"""Harmony, gpt-oss's format: a series of messages whose headers name a channel, or a tool."""

import re
from collections.abc import Container

from tokenway_pipeline.model.formats.cursor import Cursor, Scan, markers
from tokenway_pipeline.model.formats.parsed_output import (
    Content,
    PendingCall,
    Reasoning,
    Transcript,
)
from tokenway_pipeline.model.formats.scanners.literals import LiteralReader, mend_arguments

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
STOP_TOKENS = ("<|call|>", "<|return|>")
ENDINGS = (END, *STOP_TOKENS)
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDINGS)

REASONING_CHANNEL = "analysis"
TOOL_NAMESPACE = "functions."

_RECIPIENT = "to="
_FIELDS = (START, CHANNEL, CONSTRAIN, _RECIPIENT)
_CONTENT_TYPES = ("json", "code")
_WORD = re.compile(r"[^\s<]*")
# A header also ends the message before it, if the model forgot to.
_BODY_ENDS = markers(*ENDINGS, START, CHANNEL)
_TOOL_NAME = re.compile(r"(?!assistant$|user$)[^\W\d][\w.:/-]*")


def read_channels(
    transcript: Transcript, names: Container[str], *, in_message: bool, thinking: bool
) -> Scan[None]:
    cursor = transcript.cursor
    transcript.begin_verbatim(Reasoning if thinking else Content)
    if not in_message:
        yield from _open_message(transcript, names)
    while marker := (yield from transcript.copy_prose(_BODY_ENDS)):
        if marker in ENDINGS:
            cursor.advance(len(marker))
            cursor.settle()
            transcript.begin_verbatim(Content)
        yield from _open_message(transcript, names)


def _open_message(transcript: Transcript, names: Container[str]) -> Scan[None]:
    """A header that is broken, or whose message is no call, is left to become prose."""
    cursor = transcript.cursor
    header: dict[str, str] = {}
    if not (yield from _read_header(cursor, header)):
        if cursor.cut_off or (cursor.ended and header.keys() & {START, CHANNEL}):
            cursor.drop_rest()
        return
    thinking = header.get(CHANNEL) == REASONING_CHANNEL
    transcript.begin_verbatim(Reasoning if thinking else Content)
    if _RECIPIENT not in header:
        cursor.settle()
        return
    call = PendingCall(transcript)
    call.name = header[_RECIPIENT].removeprefix(TOOL_NAMESPACE)
    if not names or not (call.name in names or _TOOL_NAME.fullmatch(call.name)):
        return
    yield from cursor.skip_space()
    if (yield from cursor.peek(ENDINGS)):
        call.write("{}")
        call.complete()
    elif (yield from cursor.look()) == "{":
        ends = _BODY_ENDS.literals
        whole = yield from LiteralReader(cursor, call, ends).read_container()
        if whole or (yield from mend_arguments(cursor, call, ends)):
            call.complete()
    elif cursor.cut_off:
        cursor.drop_rest()


def _read_header(cursor: Cursor, fields: dict[str, str]) -> Scan[bool]:
    while True:
        types = _CONTENT_TYPES if fields else ()
        found = yield from cursor.take_spaced(MESSAGE, *_FIELDS, *types)
        if found is None:
            return False
        if found == MESSAGE:
            return True
        if found in _FIELDS:
            yield from cursor.skip_space()
            fields[found] = yield from cursor.take_run(_WORD)
