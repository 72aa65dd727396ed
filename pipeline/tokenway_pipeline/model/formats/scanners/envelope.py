"""Reads a call written as one JSON object, such as `{"name": ..., "arguments": {...}}`."""

from collections.abc import Container

from tokenway_pipeline.model.formats.call_ids import is_mistral_call_id
from tokenway_pipeline.model.formats.scanners.cursor import Cursor, Scan, Write
from tokenway_pipeline.model.formats.scanners.json_text import copy_json, read_json_string
from tokenway_pipeline.model.formats.scanners.transcript import PendingCall
from tokenway_pipeline.model.formats.scanners.values import escape_surrogates

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_LABEL_KEYS = ('"id"', '"type"')
_NAME_KEY = '"name"'


def read_envelope(cursor: Cursor, call: PendingCall, names: Container[str]) -> Scan[bool]:
    """True once the arguments are whole. Any other key shows early that this is plain JSON."""
    if not (yield from cursor.take("{")):
        return False
    early_arguments: list[str] = []
    while True:
        key = yield from _read_key(cursor, _NAME_KEY, *_ARGUMENT_KEYS, *_LABEL_KEYS)
        if key in _ARGUMENT_KEYS and not early_arguments:
            write = call.write if call.name else early_arguments.append
            if not (yield from _copy_arguments(cursor, write)):
                return False
        elif key == _NAME_KEY and not call.name:
            name = yield from read_json_string(cursor)
            if name is None or name not in names:
                return False
            call.name = name
            if early_arguments:
                call.write("".join(early_arguments))
        elif key in _LABEL_KEYS and (label := (yield from read_json_string(cursor))) is not None:
            if key == '"id"' and is_mistral_call_id(label):
                call.id = label
        else:
            return False
        if call.started:
            yield from _skip_rest(cursor)
            return True
        after = yield from cursor.take_spaced(",", "}")
        if after == "}" and call.name:
            call.write("{}")
        if after != ",":
            return call.started


def _read_key(cursor: Cursor, *keys: str) -> Scan[str | None]:
    key = yield from cursor.take_spaced(*keys)
    if key is None or not (yield from cursor.take_spaced(":")):
        return None
    yield from cursor.skip_space()
    return key


def _copy_arguments(cursor: Cursor, write: Write) -> Scan[bool]:
    if (yield from cursor.look()) == "{":
        return (yield from copy_json(cursor, write))
    if (yield from cursor.take("null")):
        write("{}")
        return True
    # Some models encode the object as a string, as OpenAI's API does.
    text = yield from read_json_string(cursor)
    if text is None or not text.lstrip().startswith("{"):
        return False
    write(escape_surrogates(text))
    return True


def _skip_rest(cursor: Cursor) -> Scan[None]:
    while (after := (yield from cursor.take_spaced(",", "}"))) == ",":
        key = yield from _read_key(cursor, *_LABEL_KEYS)
        if key is None or (yield from read_json_string(cursor)) is None:
            return
        cursor.settle()
    if after:
        cursor.settle()
