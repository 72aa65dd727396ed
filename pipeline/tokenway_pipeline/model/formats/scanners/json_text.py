"""Finds where a JSON value ends, without building it."""

import json
import re

from tokenway_pipeline.model.formats.scanners.cursor import Cursor, Scan, Write

# JSON has no `<` or backquote outside strings: there, the model has gone on to a marker.
_STRUCTURE = re.compile(r'["{}\[\]<`]')
_STRING_END = re.compile(r'["\\]')
# Models put raw newlines in strings.
_decode = json.JSONDecoder(strict=False).decode


def copy_json(cursor: Cursor, write: Write) -> Scan[bool]:
    """Passes on the object, array or string that starts here. False if it never closes."""
    depth, in_string, escaped = 0, False, False
    while True:
        text, position = cursor.text, cursor.position
        closed: bool | None = None
        while closed is None and position < len(text):
            if escaped:
                position, escaped = position + 1, False
            found = (_STRING_END if in_string else _STRUCTURE).search(text, position)
            if found is None:
                position = len(text)
                break
            position, character = found.end(), found.group()
            if character == "\\":
                escaped = True
            elif character == '"':
                in_string = not in_string
            elif character in "<`":
                position, closed = found.start(), False
            else:
                depth += 1 if character in "{[" else -1
            if depth == 0 and not in_string:
                closed = True
        if position > cursor.position:
            write(cursor.advance(position - cursor.position))
        if closed is not None or cursor.ended:
            return bool(closed)
        yield


def read_json_string(cursor: Cursor) -> Scan[str | None]:
    parts: list[str] = []
    if (yield from cursor.look()) != '"' or not (yield from copy_json(cursor, parts.append)):
        return None
    try:
        return str(_decode("".join(parts)))
    except ValueError:
        return None
