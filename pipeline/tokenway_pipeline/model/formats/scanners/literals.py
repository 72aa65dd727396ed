"""Rewrites Python's and Gemma's literals as JSON while they are generated."""

import json
import re
import sys
from collections.abc import Callable, Sequence

from tokenway_pipeline.model.formats.layout import Quote
from tokenway_pipeline.model.formats.scanners.cursor import Cursor, Scan, Write, markers
from tokenway_pipeline.model.formats.scanners.values import (
    escape_surrogates,
    escaped,
    quoted,
    typed_json,
)
from tokenway_pipeline.model.formats.tools import ANY_TYPE, STRING, Types

PYTHON_QUOTES = tuple(
    Quote(prefix + mark, mark, has_escapes=not prefix)
    for prefix in ("", "r")
    for mark in ('"', "'", '"""', "'''")
)

_CLOSER_OF = {"{": "}", "[": "]", "(": ")"}
_BARE_KEY = re.compile(r"""[^,:=()\[\]{}<"'\n]*""")
_BARE_VALUE = re.compile(r"""[^,()\[\]{}<"'\n]*""")
_HEX = re.compile("[0-9a-fA-F]+")
_HEX_DIGITS_AFTER = {"x": 2, "u": 4, "U": 8}
_ESCAPES = dict(zip("ntrbfav0\\'\"/", "\n\t\r\b\f\a\v\0\\'\"/", strict=True)) | {"\n": ""}


class LiteralReader:
    """Keeps its own stack of brackets, so that no depth of nesting can exhaust Python's."""

    def __init__(
        self,
        cursor: Cursor,
        write: Write,
        quotes: Sequence[Quote],
        types_of: Callable[[str], Types] = lambda key: ANY_TYPE,
    ) -> None:
        self._cursor = cursor
        self._write = write
        self._quotes = {quote.open: quote for quote in quotes}
        self._types_of = types_of

    def read_container(self) -> Scan[bool]:
        """Reads the object or list whose bracket comes next. False if it breaks off."""
        opener = self._cursor.advance(1)
        return self._read_items(_CLOSER_OF[opener], keyed=opener == "{")

    def read_keywords(self) -> Scan[bool]:
        """Reads `key=value` pairs up to and with the closing parenthesis."""
        return self._read_items(")", keyed=True)

    def _read_items(self, closer: str, *, keyed: bool) -> Scan[bool]:
        cursor = self._cursor
        enclosing: list[tuple[str, bool]] = []
        # Punctuation waits for the next item, since JSON allows no comma before a bracket.
        owed = "{" if keyed else "["
        while True:
            if (yield from cursor.take_spaced(closer)):
                self._write(owed.removesuffix(", ") + ("}" if keyed else "]"))
                if not enclosing:
                    return True
                closer, keyed = enclosing.pop()
            else:
                types = ANY_TYPE
                if keyed:
                    key = yield from self._read_key("=" if closer == ")" else ":")
                    if key is None:
                        return False
                    owed += key + ": "
                    types = ANY_TYPE if enclosing else self._types_of(json.loads(key))
                self._write(owed)
                if opener := (yield from cursor.take_spaced(*_CLOSER_OF)):
                    enclosing.append((closer, keyed))
                    closer, keyed = _CLOSER_OF[opener], opener == "{"
                    self._write("{" if keyed else "[")
                    owed = ""
                    continue
                if not (yield from self._read_scalar(types)):
                    return False
            owed = ", "
            if not (yield from cursor.take_spaced(",")) and (yield from cursor.look()) != closer:
                return False

    def _read_key(self, assignment: str) -> Scan[str | None]:
        """The key, as a JSON string."""
        cursor = self._cursor
        if opener := (yield from cursor.take(*self._quotes)):
            parts: list[str] = []
            if not (yield from self._read_string(opener, parts.append)):
                return None
            key = "".join(parts)
        elif word := (yield from cursor.take_run(_BARE_KEY)).rstrip():
            key = quoted(word)
        else:
            return None
        return key if (yield from cursor.take_spaced(assignment)) else None

    def _read_scalar(self, types: Types) -> Scan[bool]:
        write = self._write
        if opener := (yield from self._cursor.take(*self._quotes)):
            return (yield from self._read_string(opener, write))
        word = (yield from self._cursor.take_run(_BARE_VALUE)).rstrip()
        if word:
            # Strings have quotes here, so only a schema that wants a string makes a word one.
            wants_string = types <= {"string", "null"}
            write(typed_json(word, types | {"null"} if wants_string else ANY_TYPE - STRING))
        return bool(word)

    def _read_string(self, opener: str, write: Write) -> Scan[bool]:
        cursor, quote = self._cursor, self._quotes[opener]
        stops = markers(quote.close, "\\") if quote.has_escapes else markers(quote.close)
        write('"')
        while stop := (yield from cursor.copy_until(stops, lambda text: write(escaped(text)))):
            cursor.advance(len(stop))
            if stop == quote.close:
                write('"')
                return True
            write(escape_surrogates(escaped((yield from _read_escape(cursor)))))
        return False


def _read_escape(cursor: Cursor) -> Scan[str]:
    """What the backslash just read stands for: itself, if no known escape follows."""
    letter = yield from cursor.look()
    if letter in _ESCAPES:
        return _ESCAPES[cursor.advance(1)]
    if count := _HEX_DIGITS_AFTER.get(letter):
        digits = (yield from cursor.look(1 + count))[1:]
        if len(digits) == count and _HEX.fullmatch(digits) and int(digits, 16) <= sys.maxunicode:
            cursor.advance(1 + count)
            return chr(int(digits, 16))
    return "\\"
