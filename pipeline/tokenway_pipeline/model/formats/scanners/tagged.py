"""Rewrites arguments that stand between tags as JSON while they are generated."""

import re
from functools import cache

from tokenway_pipeline.model.formats.cursor import Cursor, Scan, Write, markers
from tokenway_pipeline.model.formats.layout import PYTHON_QUOTES, LiteralArguments, TaggedArguments
from tokenway_pipeline.model.formats.parsed_output import PendingCall
from tokenway_pipeline.model.formats.scanners.literals import LiteralReader, set_aside
from tokenway_pipeline.model.formats.scanners.values import ValueWriter, quoted
from tokenway_pipeline.model.formats.tools import STRING, Shape, Types

_PYTHON = LiteralArguments(PYTHON_QUOTES)
_ITEM = "item"


class TaggedReader:
    """`closers` end this call, and `next_calls` are the ways in which another may begin."""

    def __init__(
        self,
        cursor: Cursor,
        call: PendingCall,
        tags: TaggedArguments,
        closers: tuple[str, ...],
        next_calls: tuple[str, ...],
    ) -> None:
        self._cursor = cursor
        self._call = call
        self._tags = tags
        self._closers = closers
        self._next_calls = next_calls
        # The beginnings of the tool's arguments that the model has not yet given.
        self._expected: set[str] = set()

    def read(self, shape: Shape) -> Scan[bool]:
        """True if the arguments run, unbroken, up to one of the call's closers."""
        cursor, call, tags = self._cursor, self._call, self._tags
        self._expected = {tags.key_open + key + tags.key_close for key in shape.keys}
        call.unclosed.append("}")
        owed = "{"
        while (yield from cursor.take_spaced(tags.key_open)):
            key = (yield from cursor.take_run(_key_before(tags.key_close))).strip()
            # Either of the tags between a key and its value may be missing, but not both.
            closed = yield from cursor.take(tags.key_close)
            opener = yield from self._read_value_open()
            if not (closed or opener) or not (yield from cursor.look()):
                return False
            self._expected.discard(tags.key_open + key + tags.key_close)
            types = tags.value_opens.get(opener or "") or shape.member(key).types
            if not (yield from self._read_value(f"{owed}{quoted(key)}: ", types)):
                return False
            owed = ", "
        if not (yield from cursor.peek(self._closers)):
            return False
        call.close(owed.removesuffix(", "))
        return True

    def _read_value_open(self) -> Scan[str | None]:
        cursor, opens = self._cursor, self._tags.value_opens
        if not opens:
            return None
        space = yield from cursor.skip_space()
        opener = yield from cursor.take(*opens)
        if opener is None and (yield from self._ends_within(tuple(opens))):
            cursor.advance(len(cursor.text))
        elif opener is None:
            cursor.unread(space.removeprefix("\n"))
        return opener

    def _read_value(self, before: str, types: Types) -> Scan[bool]:
        cursor, tags = self._cursor, self._tags
        yield from cursor.take(tags.padding)
        if tags.quote and (yield from cursor.take(tags.quote.open)):
            value = ValueWriter(STRING, self._call, before)
            close = tags.quote.close + tags.value_close
            whole = bool((yield from cursor.copy_until(markers(close), value.write)))
            cursor.advance(len(close))
            value.close(whole=whole)
            return whole
        if "string" not in types and types & {"object", "array"}:
            yield from cursor.skip_space()
            if (yield from cursor.peek(("{", "["))):
                return (yield from self._read_container(before))
        value = ValueWriter(types, self._call, before)
        whole = yield from self._copy_to_close(value.write)
        value.close(whole=whole)
        return whole

    def _read_container(self, before: str) -> Scan[bool]:
        cursor, call = self._cursor, self._call
        ends = (self._tags.value_close, *self._closers)
        yield from LiteralReader(cursor, call, ends, _PYTHON).read_container(before)
        rest = [cursor.unsettled()]
        if not (yield from self._copy_to_close(rest.append)):
            call.write("".join(rest))
            return False
        set_aside(call, "".join(rest))
        call.close_to(1)
        cursor.settle()
        return True

    def _copy_to_close(self, write: Write) -> Scan[bool]:
        """Values are not escaped, so a tag ends one only before what may follow that tag."""
        cursor, tags = self._cursor, self._tags
        closes = (tags.padding + tags.value_close, tags.value_close)
        followers = (tags.key_open, *self._closers)
        stops = markers(*closes, *tags.implied_closes, *followers, *(f"\n{f}" for f in followers))
        while stop := (yield from cursor.copy_until(stops, write)):
            if stop in tags.implied_closes:
                return True
            if stop in closes:
                text = cursor.advance(len(stop)) + (yield from cursor.skip_space())
                if (yield from cursor.peek(followers)) or (yield from self._ends_within(followers)):
                    return True
            elif stop.endswith(tags.key_open):
                text = cursor.advance(len(stop) - len(tags.key_open))
                if (yield from cursor.peek(self._expected)):
                    return True
                text += cursor.advance(len(tags.key_open))
            else:
                text = yield from cursor.take_all(self._closers)
                ends_turn = not (yield from cursor.look()) and not cursor.cut_off
                if ends_turn or (yield from cursor.peek(self._next_calls)):
                    cursor.unread(text)
                    return True
            write(text)
        return False

    def _ends_within(self, literals: tuple[str, ...]) -> Scan[bool]:
        if not self._cursor.ended:
            return False
        rest = yield from self._cursor.look(max(map(len, literals)))
        return any(literal.startswith(rest) for literal in literals)


def read_elements(
    cursor: Cursor, call: PendingCall, prefix: str, closers: tuple[str, ...], shape: Shape
) -> Scan[bool]:
    """True if the elements run, unbroken, up to one of the call's closers."""
    opening, closing = f"{prefix}<", f"{prefix}</"
    call.unclosed.append("}")
    enclosing, owed = [shape], "{"
    while tag := (yield from cursor.take_spaced(opening, closing, *closers)):
        if tag in closers:
            cursor.unread(tag)
            call.close_to(1)
            call.close(owed if owed == "{" else "")
            return True
        name = yield from cursor.take_run(_key_before(">"))
        if not (yield from cursor.take(">")) or (tag == closing and len(enclosing) == 1):
            return False
        if tag == closing:
            enclosing.pop()
            call.close()
            continue
        if call.unclosed[-1] == "}":
            shape, owed = enclosing[-1].member(name), f"{owed}{quoted(name)}: "
        else:
            shape = enclosing[-1].item()
        types, space = shape.types, (yield from cursor.skip_space())
        following = yield from cursor.peek((opening, closing, f"{opening}{_ITEM}>"))
        is_empty = following == closing
        has_members = not is_empty or ("string" not in types and types & {"object", "array"})
        if following and has_members and (is_empty or types != STRING):
            is_list = "array" in types and ("object" not in types or following != opening)
            call.open(owed, "[" if is_list else "{")
            enclosing.append(shape)
            owed = ", " if is_empty else ""
            continue
        value = ValueWriter(types, call, owed)
        value.write(space)
        whole = bool((yield from cursor.copy_until(markers(prefix), value.write)))
        value.close(whole=whole)
        if (yield from cursor.take(f"{closing}{name}>")):
            cursor.settle()
        owed = ", "
    return False


@cache
def _key_before(close: str) -> re.Pattern[str]:
    return re.compile(f'[^<>"\\n{re.escape(close[0])}]*')
