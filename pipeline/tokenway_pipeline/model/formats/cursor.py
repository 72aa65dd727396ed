"""A reading position in text that arrives in chunks."""

import re
from collections.abc import Callable, Collection, Generator
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")
Scan = Generator[None, None, _Result]
Write = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_NOTHING = "(?!)"


class Markers:
    """Literals to look for in running text."""

    def __init__(self, literals: tuple[str, ...]) -> None:
        self.literals = literals
        # Each pattern also matches a beginning of its literal that the chunk's end cuts off.
        patterns = (
            re.escape(literal[0]) + "".join(rf"(?:{re.escape(char)}|\Z)" for char in literal[1:])
            for literal in literals
        )
        self.search = re.compile("|".join(patterns) or _NOTHING).search
        first_characters = "".join(re.escape(literal[0]) for literal in literals)
        # Text in which this finds nothing can start no marker, and holds no padding.
        self.search_suspect = re.compile(f"[\n{first_characters}]").search


@cache
def markers(*literals: str) -> Markers:
    return Markers(literals)


class Cursor:
    """Remembers what was read until it is settled, so that a false start can become prose."""

    __slots__ = ("_settled", "_unsettled", "cut_off", "ended", "idle", "position", "text")

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False
        # Whether the output ended at a limit, and not where the model ended its turn.
        self.cut_off = False
        # Whether `copy_until` is waiting with nothing left over.
        self.idle = False
        self._settled = 0
        self._unsettled: list[str] = []

    def extend(self, text: str) -> None:
        if self._settled < self.position:
            self._unsettled.append(self.text[self._settled : self.position])
        self.text = self.text[self.position :] + text
        self.position = self._settled = 0

    def settle(self) -> None:
        """All that was read so far is accounted for."""
        self._settled = self.position
        self._unsettled.clear()

    def unsettled(self) -> str:
        return "".join(self._unsettled) + self.text[self._settled : self.position]

    def advance(self, count: int) -> str:
        passed = self.text[self.position : self.position + count]
        self.position += len(passed)
        return passed

    def unread(self, text: str) -> None:
        """Steps back over the last text that was read, which must not be settled yet."""
        if len(text) <= self.position - self._settled:
            self.position -= len(text)
            return
        self._unsettled = [self.unsettled().removesuffix(text)]
        self.text = text + self.text[self.position :]
        self.position = self._settled = 0

    def drop_rest(self) -> None:
        self.position = len(self.text)
        self.settle()

    def look(self, count: int = 1) -> Scan[str]:
        """The next characters, which are fewer than `count` only at the end of the output."""
        while len(self.text) - self.position < count and not self.ended:
            yield
        return self.text[self.position : self.position + count]

    def peek(self, literals: Collection[str]) -> Scan[str | None]:
        """The longest of the literals that comes next."""
        while True:
            text, position = self.text, self.position
            longest, undecided = None, False
            for literal in literals:
                ahead = text[position : position + len(literal)]
                if ahead == literal:
                    longest = max(longest or "", literal, key=len)
                elif literal.startswith(ahead):
                    undecided = True
            if self.ended or not undecided:
                return longest
            yield

    def take(self, *literals: str) -> Scan[str | None]:
        found = yield from self.peek(literals)
        self.position += len(found or "")
        return found

    def take_spaced(self, *literals: str) -> Scan[str | None]:
        """Like `take`, after any whitespace."""
        yield from self.skip_space()
        return (yield from self.take(*literals))

    def take_run(self, run: re.Pattern[str]) -> Scan[str]:
        """All that a pattern of the form `[...]*` matches from here."""
        parts = []
        while True:
            if found := run.match(self.text, self.position):
                parts.append(found.group())
                self.position = found.end()
            if self.position < len(self.text) or self.ended:
                return "".join(parts)
            yield

    def skip_space(self) -> Scan[str]:
        return self.take_run(_SPACE)

    def take_all(self, literals: Collection[str]) -> Scan[str]:
        """As many of the literals as come next, with the whitespace around them."""
        parts = [(yield from self.skip_space())]
        while literal := (yield from self.take(*literals)):
            parts += (literal, (yield from self.skip_space()))
        return "".join(parts)

    def copy_until(self, stops: Markers, write: Write) -> Scan[str | None]:
        """Passes text on, up to a marker, which is left unread. None at the end of the output."""
        while True:
            found = stops.search(self.text, self.position)
            count = (found.start() if found else len(self.text)) - self.position
            if count:
                write(self.advance(count))
            if found:
                if marker := (yield from self.peek(stops.literals)):
                    return marker
                write(self.advance(1))
            elif self.ended:
                return None
            else:
                self.idle = True
                yield
                self.idle = False
