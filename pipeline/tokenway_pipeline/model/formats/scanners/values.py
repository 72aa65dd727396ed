"""Gives a JSON type to a value that the model wrote without quotes."""

import json
import math
import re
from json.encoder import encode_basestring

import msgspec

from tokenway_pipeline.model.formats.parsed_output import PendingCall
from tokenway_pipeline.model.formats.tools import STRING, Types

_WORDS = {
    "true": ("boolean", "true"),
    "True": ("boolean", "true"),
    "false": ("boolean", "false"),
    "False": ("boolean", "false"),
    "null": ("null", "null"),
    "None": ("null", "null"),
}
_CONTAINERS = {"{": "object", "[": "array"}
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")
# Text that may be a string is taken for one once it is longer than any likely number.
_LONGEST_SCALAR = 40


def quoted(text: str) -> str:
    return encode_basestring(text)


def escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]


def escape_surrogates(json_text: str) -> str:
    """Half of a surrogate pair has no UTF-8 form, so it can be sent only as an escape."""
    return json_text.encode(errors="backslashreplace").decode()


def typed_json(text: str, types: Types) -> str:
    """The JSON for `text`. What fits none of the types becomes a string, so it is not lost."""
    bare = text.strip()
    if "string" not in types:
        return _scalar(bare) or _valid_json(bare) or quoted(text)
    if bare in _WORDS and _WORDS[bare][0] in types:
        return _WORDS[bare][1]
    number = _JSON_NUMBER.fullmatch(bare)
    if number and ("number" in types or ("integer" in types and not number["fraction"])):
        return bare
    if _CONTAINERS.get(bare[:1]) in types:
        return _valid_json(bare) or quoted(text)
    return quoted(text)


def _scalar(text: str) -> str | None:
    """Also reads spellings that JSON lacks, such as `TRUE`, `1_000` and `.5`."""
    if word := _WORDS.get(text.capitalize()) or _WORDS.get(text.lower()):
        return word[1]
    if _JSON_NUMBER.fullmatch(text):
        return text
    for convert in (int, float):
        try:
            number = convert(text)
            return json.dumps(number) if math.isfinite(number) else None
        except (ValueError, OverflowError):
            continue
    return None


def _valid_json(text: str) -> str | None:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return text


class ValueWriter:
    """Streams a value as a JSON string as soon as it can be nothing else."""

    def __init__(self, types: Types, call: PendingCall, before: str) -> None:
        self._types = types
        self._call = call
        self._parts: list[str] = []
        self._length = 0
        self._may_stream = "string" in types
        self._streaming = types == STRING
        if self._streaming:
            call.open(before, '"')
        else:
            call.write(before)

    def write(self, text: str) -> None:
        if self._streaming:
            self._call.write(escaped(text))
            return
        self._parts.append(text)
        self._length += len(text)
        if self._may_stream and self._length > _LONGEST_SCALAR:
            so_far = "".join(self._parts)
            self._may_stream = False
            if _CONTAINERS.get(so_far[:_LONGEST_SCALAR].lstrip()[:1]) not in self._types:
                self._streaming = True
                self._call.open("", '"')
                self._call.write(escaped(so_far))

    def close(self, *, whole: bool) -> None:
        text = "".join(self._parts)
        if self._streaming:
            if whole:
                self._call.close()
        elif whole:
            self._call.write(typed_json(text, self._types))
        else:
            self._call.open("", '"')
            self._call.write(escaped(text))
