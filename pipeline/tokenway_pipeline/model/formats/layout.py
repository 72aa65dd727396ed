"""The vocabulary in which a tool-call format is described.

Literals are spelled as the model's template writes them. The parser accepts any whitespace
around each; a grammar forces the spelling given.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from tokenway_pipeline.model.formats.call_ids import CallIdMaker, openai_call_id
from tokenway_pipeline.model.formats.tools import Types


class Slot(Enum):
    """A part of a call's head that varies."""

    NAME = auto()
    COUNTER = auto()
    ID = auto()


@dataclass(frozen=True)
class Maybe:
    """A literal that the model may leave out, along with the slot that follows it."""

    literal: str
    slot: Slot | None = None


Step = str | Slot | Maybe


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object."""


@dataclass(frozen=True)
class JsonEnvelope:
    """A JSON object that holds the name as well as the arguments."""

    arguments_key: str = "arguments"


@dataclass(frozen=True)
class TaggedArguments:
    """A pair of tags around each value, whose text is not quoted or escaped."""

    key_open: str
    key_close: str
    value_close: str
    # What may stand between key and value, with the types that it states (None: ask the schema).
    value_opens: Mapping[str, Types | None] = field(default_factory=dict)
    # Written on both sides of a value, and no part of it.
    padding: str = ""
    # These end a value whose closing tag the model forgot.
    implied_closes: tuple[str, ...] = ()
    # Whether the model is also trained to write one JSON object in place of the tags.
    knows_json: bool = False


@dataclass(frozen=True)
class Quote:
    open: str
    close: str
    has_escapes: bool = True


@dataclass(frozen=True)
class LiteralArguments:
    """Nested values as in a programming language: like JSON, with other quotes and bare keys."""

    quotes: tuple[Quote, ...]
    # Whether these are the `key=value` pairs of a call whose head opened the parenthesis.
    keywords: bool = False


Arguments = JsonArguments | JsonEnvelope | TaggedArguments | LiteralArguments


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A run of calls: `start`, then `head`, `arguments` and `tail` for each call, then `end`."""

    # The markers at which prose gives way to this layout.
    openers: tuple[str, ...]
    # Whether the openers count only at the very start of the answer, being common in prose.
    leading: bool = False
    start: tuple[str, ...] = ()
    head: tuple[Step, ...] = ()
    arguments: Arguments
    tail: tuple[str, ...] = ()
    separator: str = ""
    end: tuple[str, ...] = ()

    def literals(self) -> Iterator[str]:
        yield from (*self.openers, *self.start, *self.tail, self.separator, *self.end)
        for step in self.head:
            if not isinstance(step, Slot):
                yield step if isinstance(step, str) else step.literal
        match self.arguments:
            case TaggedArguments() as tags:
                yield from (tags.key_open, tags.key_close, *tags.value_opens, tags.value_close)
            case LiteralArguments(quotes):
                yield from (quote.close for quote in quotes)


@dataclass(frozen=True, eq=False)
class ToolFormat:
    name: str
    layouts: tuple[Layout, ...] = ()
    # What the template puts between prose and a call.
    padding: str = ""
    # Called with the tool's name and the number of calls before it in the whole conversation.
    call_id: CallIdMaker = openai_call_id
    # Set where calls are messages on a channel of their own, as in Harmony, and not layouts.
    channel_markers: tuple[str, ...] = ()

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The literals that the parser must see, even where they are special tokens."""
        literals = (text.strip() for layout in self.layouts for text in layout.literals())
        return (*dict.fromkeys(filter(None, literals)), *self.channel_markers)

    @cached_property
    def by_opener(self) -> Mapping[str, Layout]:
        return {opener: layout for layout in self.layouts for opener in layout.openers}

    @cached_property
    def leading_openers(self) -> tuple[str, ...]:
        return tuple(opener for opener, layout in self.by_opener.items() if layout.leading)

    @cached_property
    def prose_openers(self) -> tuple[str, ...]:
        return tuple(opener for opener, layout in self.by_opener.items() if not layout.leading)
