"""The content, reasoning and calls that the parser hands back, in pieces that are never empty."""

from json.encoder import encode_basestring

from msgspec import Struct

from tokenway_pipeline.model.formats.cursor import Cursor, Markers, Scan


class Content(Struct, frozen=True, gc=False):
    text: str


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    """A tool call begins. `id` is set only if the model wrote one that can be used."""

    index: int
    name: str
    id: str | None = None


class CallArguments(Struct, frozen=True, gc=False):
    """The next stretch of a call's arguments, which add up to a JSON object."""

    index: int
    text: str


Piece = Content | Reasoning | CallStart | CallArguments
Prose = type[Content] | type[Reasoning]

# Under this key, a call's arguments keep the text that could not be read as arguments.
UNPARSED_KEY = "_unparsed"
_NO_VALUE = " null"
_CLOSER_OF = {"{": "}", "[": "]", '"': '"', ":": _NO_VALUE}


class Transcript:
    """Turns what the scanners read into pieces, and decides which whitespace is only padding."""

    def __init__(self, cursor: Cursor, call_padding: str) -> None:
        self.cursor = cursor
        self.kind: Prose = Content
        self.calls_started = 0
        self.calls_completed = 0
        self._call_padding = call_padding
        self._pieces: list[Piece] = []
        # The parts of the newest piece, and its kind: None for arguments.
        self._parts: list[str] = []
        self._parts_kind: Prose | None = None
        self._stops: Markers | None = None
        # Whitespace that is dropped if a marker follows it, and sent if text does.
        self._withheld: list[str] = []
        self._padding = call_padding
        self._blank = True
        self._trims_start = False
        self._has_content = False

    def begin(self, kind: Prose, *, continued: bool = False) -> None:
        """Starts a stretch of prose after a marker. The newlines on both sides of it go."""
        self.kind = kind
        self._withheld.clear()
        self._padding = "\n" if kind is Reasoning else self._call_padding
        self._blank = not continued
        self._trims_start = kind is Reasoning or not self._has_content

    def begin_verbatim(self, kind: Prose) -> None:
        self.begin(kind, continued=True)
        self._padding = ""

    def copy_prose(self, stops: Markers) -> Scan[str | None]:
        """Passes on what was read in vain, and then the text up to the next marker."""
        self.give_back()
        self._stops = stops
        marker = yield from self.cursor.copy_until(stops, self._write_prose)
        self._stops = None
        return marker

    def give_back(self) -> None:
        if text := self.cursor.unsettled():
            self._write_prose(text)

    def flowing_until(self) -> Markers | None:
        """Set while text that has none of these markers' first characters needs no scanning."""
        return self._stops if self.cursor.idle and not (self._blank or self._withheld) else None

    def start_call(self, name: str, call_id: str | None) -> None:
        self._seal()
        self._pieces.append(CallStart(self.calls_started, name, call_id))
        self.calls_started += 1
        self.begin(Content)

    def write_arguments(self, text: str) -> None:
        self.cursor.settle()
        self._add(None, text)

    def finish(self) -> None:
        self.give_back()
        text = "".join(self._withheld)
        if not self._blank or not (self.calls_started or self._trims_start):
            self._add(self.kind, text)

    def drain(self) -> list[Piece]:
        self._seal()
        pieces, self._pieces = self._pieces, []
        return pieces

    def _write_prose(self, text: str) -> None:
        self.cursor.settle()
        withheld = self._withheld
        if self._blank:
            withheld.append(text)
            if text.isspace():
                return
            text = "".join(withheld).lstrip("\n" if self._trims_start else "")
            withheld.clear()
            self._blank = False
            self._has_content |= self.kind is Content
        body = text.rstrip(self._padding)
        if body:
            self._add(self.kind, "".join(withheld) + body)
            withheld.clear()
        if len(body) < len(text):
            withheld.append(text[len(body) :])

    def _add(self, kind: Prose | None, text: str) -> None:
        if kind is not self._parts_kind:
            self._seal()
            self._parts_kind = kind
        self._parts.append(text)

    def _seal(self) -> None:
        text, kind = "".join(self._parts), self._parts_kind
        self._parts.clear()
        if text:
            self._pieces.append(kind(text) if kind else CallArguments(self.calls_started - 1, text))


class PendingCall:
    """A call is announced with its first arguments. Until then it may turn out to be prose.

    Readers write so that closing whatever is in `unclosed` always gives valid JSON.
    """

    __slots__ = ("_transcript", "early", "id", "last", "name", "started", "unclosed", "unparsed")

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self.name = ""
        self.id: str | None = None
        self.started = False
        # Arguments that came before the name.
        self.early: list[str] = []
        self.unclosed: list[str] = []
        # Any entry, even an empty one, means that the arguments may not be what the model meant.
        self.unparsed: list[str] = []
        # The last character written, whitespace aside.
        self.last = ""

    def write(self, text: str) -> None:
        self.last = text.rstrip()[-1:] or self.last
        if not self.started:
            if not self.name:
                self.early.append(text)
                return
            self.started = True
            self._transcript.start_call(self.name, self.id)
        self._transcript.write_arguments(text)

    @property
    def is_in_value(self) -> bool:
        """Whether to close now would cut a string short, or leave a key with no value."""
        return self.unclosed[-1] in ('"', _NO_VALUE)

    def add(self, text: str) -> None:
        """Writes a value, or the start of one."""
        if self.unclosed and self.unclosed[-1] == _NO_VALUE:
            self.unclosed.pop()
        self.write(text)

    def open(self, before: str, mark: str) -> None:
        """Begins an object, a list, a string, or with a colon the value of a key."""
        self.add(before + mark)
        self.unclosed.append(_CLOSER_OF[mark])

    def close(self, before: str = "") -> None:
        if self.unparsed and len(self.unclosed) == 1:
            comma = "" if self.last == "{" else ", "
            before = f'{comma}"{UNPARSED_KEY}": {encode_basestring("".join(self.unparsed))}'
        self.write(before + self.unclosed.pop())

    def close_to(self, depth: int) -> None:
        while len(self.unclosed) > depth:
            self.close()

    def complete(self) -> None:
        self._transcript.calls_completed += not self.unparsed
