"""The vocabulary in which a format of calls or of reasoning is described.

Literals are spelled as the model's template writes them. The parser accepts any whitespace
around each; a grammar forces the spelling given.
"""

import random
import string
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import takewhile

from tokenway_pipeline.model.formats.tools import Types

CallIdMaker = Callable[[str, int], str]

_MISTRAL_LENGTH = 9
# A trainer in the same process may seed the shared generator, which would repeat ids.
_random = random.SystemRandom()


def openai_call_id(name: str, earlier_calls: int) -> str:
    return f"call_{_random.getrandbits(96):024x}"


def mistral_call_id(name: str, earlier_calls: int) -> str:
    return "".join(_random.choices(string.ascii_letters + string.digits, k=_MISTRAL_LENGTH))


def kimi_call_id(name: str, earlier_calls: int) -> str:
    return f"functions.{name}:{earlier_calls}"


def is_mistral_call_id(text: str) -> bool:
    return len(text) == _MISTRAL_LENGTH and text.isascii() and text.isalnum()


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
    name_key: str = "name"
    # A key before the name, under which the model numbers its calls.
    counter_key: str | None = None


@dataclass(frozen=True)
class Quote:
    open: str
    close: str
    has_escapes: bool = True


PYTHON_QUOTES = tuple(
    Quote(prefix + mark, mark, has_escapes=not prefix)
    for prefix in ("", "r")
    for mark in ('"', "'", '"""', "'''")
)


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
    # Stands around some strings, as CDATA does in XML.
    quote: Quote | None = None


@dataclass(frozen=True)
class ElementArguments:
    """XML elements named after the keys, with an `<item>` for each member of a list."""

    # Stands before every tag, and never in a value.
    prefix: str


@dataclass(frozen=True)
class LiteralArguments:
    """Nested values as in a programming language: like JSON, with other quotes and bare keys."""

    quotes: tuple[Quote, ...]
    # Whether these are the `key=value` pairs of a call whose head opened the parenthesis.
    keywords: bool = False
    # A quote in which the template puts a keyword's value as it is, escaping nothing.
    raw_quote: str | None = None


Arguments = JsonArguments | JsonEnvelope | TaggedArguments | ElementArguments | LiteralArguments


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A run of calls: `start`, then `head`, `arguments` and `tail` for each call, then `end`."""

    # The markers at which prose gives way to this layout.
    openers: tuple[str, ...] = ()
    # Weaker signs, such as an inner tag without its wrapper. They count only before the name of
    # a tool that was offered, and not in a thought or in Markdown code.
    bare_openers: tuple[str, ...] = ()
    # Whether the openers count only at the very start of the answer, being common in prose.
    leading: bool = False
    start: tuple[str, ...] = ()
    head: tuple[Step, ...] = ()
    arguments: Arguments
    tail: tuple[str, ...] = ()
    separator: str = ""
    end: tuple[str, ...] = ()

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """The markers that show a call to be over. A lone bracket shows nothing."""
        literals = [literal.strip() for literal in (*self.tail, *self.end)]
        return tuple(text for text in literals if len(text) > 1) or tuple(
            text for text in ["".join(literals)] if len(text) > 1
        )

    @cached_property
    def before_name(self) -> str:
        """A call's head, up to the first part that varies."""
        fixed = takewhile(lambda step: not isinstance(step, Slot), self.head)
        return "".join(step.literal if isinstance(step, Maybe) else str(step) for step in fixed)

    def literals(self) -> Iterator[str]:
        # A special token may span two literals.
        yield from ("".join(self.start) + self.before_name, "".join((*self.tail, *self.end)))
        yield from (*self.openers, *self.bare_openers)
        yield from (*self.start, *self.tail, self.separator, *self.end)
        for step in self.head:
            if not isinstance(step, Slot):
                yield step if isinstance(step, str) else step.literal
        match self.arguments:
            case TaggedArguments() as tags:
                yield from (tags.key_open, tags.key_close, *tags.value_opens, tags.value_close)
                yield from (tags.quote.open, tags.quote.close) if tags.quote else ()
            case ElementArguments(prefix):
                yield prefix
            case LiteralArguments(quotes):
                yield from (mark for quote in quotes for mark in (quote.open, quote.close))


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
        return {o: each for each in self.layouts for o in (*each.openers, *each.bare_openers)}

    @cached_property
    def leading_openers(self) -> tuple[str, ...]:
        return tuple(opener for opener, layout in self.by_opener.items() if layout.leading)

    @cached_property
    def prose_openers(self) -> tuple[str, ...]:
        return tuple(opener for opener, layout in self.by_opener.items() if not layout.leading)

    @cached_property
    def sure_openers(self) -> tuple[str, ...]:
        return tuple(opener for layout in self.layouts for opener in layout.openers)


@dataclass(frozen=True, eq=False)
class ReasoningFormat:
    """How a turn's reasoning and its answer are set apart."""

    name: str
    open: str = "<think>"
    close: str = "</think>"
    # Whether a reply starts as reasoning even if neither the prompt nor the model opens a block.
    always_thinks: bool = False
    # Whether a block may open in mid-answer. `<think>` may not: answers mention it as text.
    reopens: bool = False
    # Set where reasoning is a message on a channel of its own, as in Harmony, and not a block.
    channel_markers: tuple[str, ...] = ()
    # Markup before and after the answer's text.
    answer_open: str = ""
    answer_ends: tuple[str, ...] = ()
    # In a prompt, the assistant's own text begins after the last of these.
    turn_starts: tuple[str, ...] = ()
    # Whether thoughts stay in the content with their markers, and only set drafts apart.
    stays_in_content: bool = False

    @cached_property
    def in_content(self) -> "ReasoningFormat":
        return replace(self, stays_in_content=True)

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The literals that the parser must see, even where they are special tokens."""
        literals = (self.open, self.close, self.answer_open, *self.answer_ends)
        return (*filter(None, literals), *self.channel_markers)
