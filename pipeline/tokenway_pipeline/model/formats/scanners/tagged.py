"""Rewrites arguments that stand between tags as JSON while they are generated."""

import re

from tokenway_pipeline.model.formats.layout import TaggedArguments
from tokenway_pipeline.model.formats.scanners.cursor import Cursor, Scan, Write, markers
from tokenway_pipeline.model.formats.scanners.literals import PYTHON_QUOTES, LiteralReader
from tokenway_pipeline.model.formats.scanners.values import ValueWriter, quoted
from tokenway_pipeline.model.formats.tools import Tool, Types

_KEY = re.compile(r'[^<>"\n]*')


class TaggedReader:
    def __init__(
        self, cursor: Cursor, write: Write, tags: TaggedArguments, closers: tuple[str, ...]
    ) -> None:
        self._cursor = cursor
        self._write = write
        self._tags = tags
        self._closers = closers

    def read(self, tool: Tool) -> Scan[bool]:
        """True if the arguments run, unbroken, up to one of the call's closers."""
        cursor, tags = self._cursor, self._tags
        owed, sound = "{", True
        while (yield from cursor.take_spaced(tags.key_open)):
            key = (yield from cursor.take_run(_KEY)).strip()
            if not (yield from cursor.take(tags.key_close)):
                return False
            stated = None
            if tags.value_opens:
                opener = yield from cursor.take_spaced(*tags.value_opens)
                if opener is None:
                    return False
                stated = tags.value_opens[opener]
            self._write(f"{owed}{quoted(key)}: ")
            owed = ", "
            sound &= yield from self._read_value(stated or tool.types_of(key))
        if not (yield from cursor.peek(self._closers)):
            return False
        self._write(owed.removesuffix(", ") + "}")
        return sound

    def _read_value(self, types: Types) -> Scan[bool]:
        cursor = self._cursor
        yield from cursor.take(self._tags.padding)
        if "string" not in types and types & {"object", "array"}:
            yield from cursor.skip_space()
            if (yield from cursor.peek(("{", "["))):
                return (yield from self._read_container())
        value = ValueWriter(types, self._write)
        whole = yield from self._copy_to_close(value.write)
        value.close(whole=whole)
        return whole

    def _read_container(self) -> Scan[bool]:
        cursor = self._cursor
        sound = yield from LiteralReader(cursor, self._write, PYTHON_QUOTES).read_container()
        rest = [cursor.unsettled()]
        whole = yield from self._copy_to_close(rest.append)
        # The start is already sent, so what does not parse can only follow it as written.
        leftover = "".join(rest).strip()
        self._write(leftover)
        return sound and whole and not leftover

    def _copy_to_close(self, write: Write) -> Scan[bool]:
        """Values are not escaped, so a closing tag counts only before what may follow one."""
        cursor, tags = self._cursor, self._tags
        stops = markers(tags.padding + tags.value_close, tags.value_close, *tags.implied_closes)
        followers = (tags.key_open, *self._closers)
        while stop := (yield from cursor.copy_until(stops, write)):
            if stop in tags.implied_closes:
                return True
            cursor.advance(len(stop))
            space = yield from cursor.skip_space()
            if (yield from cursor.peek(followers)) or (yield from self._ends_within(followers)):
                return True
            write(stop + space)
        return False

    def _ends_within(self, literals: tuple[str, ...]) -> Scan[bool]:
        if not self._cursor.ended:
            return False
        rest = yield from self._cursor.look(max(map(len, literals)))
        return any(literal.startswith(rest) for literal in literals)
