"""What the output parser hands back. No piece has empty text."""

from msgspec import Struct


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
