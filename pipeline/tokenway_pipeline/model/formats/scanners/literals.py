"""Reads JSON, and Python's and Gemma's literals, and writes valid JSON while they are generated.

Valid JSON passes through as written. A slip with one reading is mended: a raw line break or a
stray backslash in a string, Python's quotes and words, a comma too many or too few.
"""

import json
import re
import sys
from collections.abc import Callable
from functools import cache

from tokenway_pipeline.model.formats.cursor import Cursor, Scan, Write, markers
from tokenway_pipeline.model.formats.layout import LiteralArguments, Quote
from tokenway_pipeline.model.formats.parsed_output import PendingCall
from tokenway_pipeline.model.formats.scanners.values import (
    escape_surrogates,
    escaped,
    quoted,
    typed_json,
)
from tokenway_pipeline.model.formats.tools import ANY_TYPE, STRING, Types

_JSON = LiteralArguments((Quote('"', '"'), Quote("'", "'")))
_CLOSER_OF = {"{": "}", "[": "]", "(": ")"}
_BARE_KEY = re.compile(r"""[^,:=()\[\]{}<"'\n]*""")
_BARE_VALUE = re.compile(r"""[^,()\[\]{}<"'\n]*""")
_JSON_WORD = re.compile(r"[\w.+-]*")
_JSON_SPACE = " \t\r\n"
_HEX = re.compile("[0-9a-fA-F]+")
_HEX_DIGITS_AFTER = {"x": 2, "u": 4, "U": 8}
_JSON_ESCAPE = r'\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}'
_PYTHON_ESCAPES = {"a": "\a", "v": "\v", "0": "\0", "\n": ""}
# After a keyword's value come another keyword, another call or the end of the calls.
_PYTHON_CODE = re.compile(r"[\s\w,()\]=.-]*")
_AFTER_KEYWORD = re.compile(r"\s*+(?:,\s*[\w.-]+\s*=|,?\s*\)\s*(?:\]\s*$|,\s*[\w.-]+\())")


class LiteralReader:
    """Keeps its own stack of brackets, so that no depth of nesting can exhaust Python's.

    `ends` are the markers that follow a call. A read that fails leaves unsettled what it did not
    write, for `mend_arguments`.
    """

    def __init__(
        self,
        cursor: Cursor,
        call: PendingCall,
        ends: tuple[str, ...],
        syntax: LiteralArguments = _JSON,
        types_of: Callable[[str], Types] | None = None,
    ) -> None:
        self._cursor = cursor
        self._call = call
        self._ends = ends
        self._is_json = syntax is _JSON
        self._quotes = {quote.open: quote for quote in syntax.quotes}
        self._raw_quote = syntax.raw_quote
        self._types_of = types_of

    def read_container(self, before: str = "") -> Scan[bool]:
        """Reads the object or list whose bracket comes next. False if it breaks off."""
        opener = self._cursor.advance(1)
        self._call.open(before, opener)
        return self._read_items(_CLOSER_OF[opener], "", keyed=opener == "{")

    def read_keywords(self) -> Scan[bool]:
        """Reads `key=value` pairs up to and with the closing parenthesis."""
        # Prose has parentheses too, so the call begins only with a first pair.
        self._call.unclosed.append("}")
        return self._read_items(")", "{", keyed=True)

    def read_text(self) -> Scan[str | None]:
        """The value of the string that comes next, if one does."""
        text = yield from self._read_quoted()
        return None if text is None else str(json.loads(text))

    def _read_items(self, closer: str, owed: str, *, keyed: bool) -> Scan[bool]:
        """Punctuation is `owed` until the next value: JSON allows no comma before a bracket."""
        cursor, call = self._cursor, self._call
        enclosing: list[tuple[str, bool]] = []
        while True:
            owed += self._kept((yield from cursor.skip_space()))
            if (yield from cursor.look()) == closer:
                cursor.advance(1)
                call.close(owed.replace("," if self._is_json else ", ", ""))
                if not enclosing:
                    return True
                closer, keyed = enclosing.pop()
                space = ""
            else:
                types = ANY_TYPE
                if keyed:
                    key = yield from self._read_key()
                    space = yield from cursor.skip_space()
                    if not key or not (yield from cursor.take("=" if closer == ")" else ":")):
                        return False
                    call.open(owed + key + self._kept(space), ":")
                    space = yield from cursor.skip_space()
                    owed = self._kept(space) if self._is_json else " "
                    if self._types_of and not enclosing:
                        types = self._types_of(json.loads(key))
                if (yield from cursor.look()) in _CLOSER_OF:
                    enclosing.append((closer, keyed))
                    opener = cursor.advance(1)
                    closer, keyed = _CLOSER_OF[opener], opener == "{"
                    call.open(owed, "{" if keyed else "[")
                    owed = ""
                    continue
                after = yield from self._read_scalar(owed, types, closer, top=not enclosing)
                if after is None:
                    return False
                space = after
            space += yield from cursor.skip_space()
            owed, following = self._kept(space), (yield from cursor.look())
            if following == ",":
                cursor.advance(1)
            elif following == closer:
                continue
            elif not (keyed and space and following == '"'):  # Else only the comma is missing.
                return False
            owed += "," if self._is_json else ", "

    def _kept(self, space: str) -> str:
        return space if self._is_json and not space.strip(_JSON_SPACE) else ""

    def _read_key(self) -> Scan[str | None]:
        """The key, as a JSON string."""
        if (yield from self._cursor.peek(self._quotes)):
            return (yield from self._read_quoted())
        word = (
            yield from self._cursor.take_run(_JSON_WORD if self._is_json else _BARE_KEY)
        ).rstrip()
        return quoted(word) if word else None

    def _read_quoted(self) -> Scan[str | None]:
        parts: list[str] = []
        opener = yield from self._cursor.take(*self._quotes)
        if opener is None or not (
            yield from self._copy_to_quote(self._quotes[opener], parts.append)
        ):
            return None
        self._cursor.advance(len(self._quotes[opener].close))
        return f'"{"".join(parts)}"'

    def _read_scalar(self, owed: str, types: Types, closer: str, *, top: bool) -> Scan[str | None]:
        """The whitespace that was read after the value, or None if there is no whole value."""
        cursor, call = self._cursor, self._call
        if opener := (yield from cursor.take(*self._quotes)):
            call.open(owed, '"')
            if top and opener == self._raw_quote:
                whole = yield from self._copy_raw_string(opener)
            else:
                whole = yield from self._copy_string(self._quotes[opener], closer)
            if not whole:
                return None
            call.close()
            return ""
        text = yield from cursor.take_run(_JSON_WORD if self._is_json else _BARE_VALUE)
        word = text.rstrip()
        if not word or not (yield from cursor.look()):
            return None
        # Strings have quotes here, so only a schema that wants a string makes a word one.
        wants_string = types <= {"string", "null"}
        call.add(owed + typed_json(word, types | {"null"} if wants_string else ANY_TYPE - STRING))
        return text[len(word) :]

    def _copy_string(self, quote: Quote, closer: str) -> Scan[bool]:
        """Quotes that the model did not escape are text, if they cannot be the string's end."""
        cursor, call = self._cursor, self._call
        inner = 0
        while (yield from self._copy_to_quote(quote, call.write, doubted=inner > 0)):
            cursor.advance(len(quote.close))
            if len(quote.close) > 1:
                return True
            following = yield from cursor.look()
            # An apostrophe has no partner.
            if inner % 2 == 0 or quote.close == "'":
                if following in ("", ",", "}", "]", closer) or following.isspace():
                    return True
                if (yield from cursor.peek(self._ends)):
                    return True
            if following == ":" and not call.unparsed:
                call.unparsed.append("")  # It may as well have closed a key.
            inner += 1
            call.write(escaped(quote.close))
        return False

    def _copy_raw_string(self, mark: str) -> Scan[bool]:
        cursor, quote = self._cursor, Quote(mark, mark, has_escapes=False)
        while (yield from self._copy_to_quote(quote, self._call.write)):
            cursor.advance(len(mark))
            following = yield from cursor.take_run(_PYTHON_CODE)
            cursor.unread(following)
            if _AFTER_KEYWORD.match(following):
                return True
            self._call.write(escaped(mark))
        return False

    def _copy_to_quote(self, quote: Quote, write: Write, *, doubted: bool = False) -> Scan[bool]:
        """Stops short at one of the `ends`, if the turn ends there or the string is `doubted`."""
        cursor = self._cursor
        match_plain = _plain_text(quote, self._ends).match
        while True:
            if plain := match_plain(cursor.text, cursor.position):
                cursor.position = plain.end()
                write(plain.group())
            if cursor.position == len(cursor.text):
                if cursor.ended:
                    return False
                yield
            elif (yield from cursor.peek((quote.close,))):
                return True
            elif quote.has_escapes and cursor.text[cursor.position] == "\\":
                write((yield from self._read_escape()))
            elif (yield from cursor.peek(self._ends)):
                if doubted:
                    return False
                markup = yield from cursor.take_all(self._ends)
                if not (yield from cursor.look()) and not cursor.cut_off:
                    cursor.unread(markup)
                    return False
                write(escaped(markup))
            else:
                write(escaped(cursor.advance(1)))

    def _read_escape(self) -> Scan[str]:
        """As JSON. A backslash that begins no known escape stands for itself."""
        cursor = self._cursor
        cursor.advance(1)
        letter = yield from cursor.look()
        if letter and letter in '"\\/bfnrt':
            return "\\" + cursor.advance(1)
        if letter == "'":
            return cursor.advance(1)
        if letter in _PYTHON_ESCAPES and not self._is_json:
            return escaped(_PYTHON_ESCAPES[cursor.advance(1)])
        if (count := _HEX_DIGITS_AFTER.get(letter)) and (letter == "u" or not self._is_json):
            digits = (yield from cursor.look(1 + count))[1:]
            if (
                len(digits) == count
                and _HEX.fullmatch(digits)
                and int(digits, 16) <= sys.maxunicode
            ):
                cursor.advance(1 + count)
                if letter == "u":
                    return "\\u" + digits
                return escape_surrogates(escaped(chr(int(digits, 16))))
        return "\\\\" if letter else "\\"


@cache
def _plain_text(quote: Quote, ends: tuple[str, ...]) -> re.Pattern[str]:
    """Text that is the same inside a JSON string, and can begin no marker."""
    special = re.escape("".join(text[0] for text in (quote.close, *ends)))
    characters = rf'[^"\\\x00-\x1f{special}]++'
    return re.compile(f"(?:{characters}|{_JSON_ESCAPE})++" if quote.has_escapes else characters)


def mend_arguments(
    cursor: Cursor, call: PendingCall, ends: tuple[str, ...], *, braced: bool = True
) -> Scan[bool]:
    """Closes arguments that broke off, if the model finished the call. Else they stay open."""
    if cursor.cut_off and not braced:  # Only the beginning of a tag is left.
        call.write("".join(call.unparsed))
        return False
    end = yield from cursor.copy_until(markers(*ends), lambda _: None)
    rest = cursor.unsettled()
    # The last marker of a turn may be a stop token, which the parser never sees.
    ends_turn = braced and not cursor.cut_off and (call.last + rest).rstrip().endswith(("}", ")]"))
    if end is None and not ends_turn:
        call.write("".join(call.unparsed) + rest)
        return False
    set_aside(call, rest)
    call.close_to(0)
    return True


def set_aside(call: PendingCall, rest: str) -> None:
    """Brackets alone say nothing that closing the open ones does not."""
    if rest.strip(_JSON_SPACE + ",}])") or call.is_in_value:
        call.unparsed.append(rest.strip())
