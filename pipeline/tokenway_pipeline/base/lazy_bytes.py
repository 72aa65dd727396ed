"""Output that is too long to make, or even to copy, in one turn of the event loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, tee
from typing import Any, TypeAlias, TypeVar

# A multiple of 3 and of 4, so that a piece goes to and from base64 without being cut again.
PIECE_BYTES = 255 << 10
# Writing this many numbers takes a few milliseconds.
PIECE_NUMBERS = 8192

T = TypeVar("T")


class LazyBytes:
    """Its pieces are made as a door sends them, and only once. It adds to bytes like bytes."""

    __slots__ = ("parts",)

    def __init__(self, *parts: Iterable[bytes]) -> None:
        self.parts = parts

    def pieces(self) -> Iterator[bytes]:
        return chain.from_iterable(self.parts)

    def copy(self) -> "LazyBytes":
        """The two share each piece, which is kept until both have given it."""
        own, other = tee(self.pieces())
        self.parts = (own,)
        return LazyBytes(other)

    def __add__(self, other: "ReplyBytes") -> "LazyBytes":
        return LazyBytes(*self.parts, *(other.parts if isinstance(other, LazyBytes) else [[other]]))

    def __radd__(self, other: bytes) -> "LazyBytes":
        return LazyBytes([other], *self.parts)

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces())

    def __len__(self) -> int:
        """At a guess. A check for a full buffer then finds it, and a token needs no other check."""
        return PIECE_BYTES


ReplyBytes: TypeAlias = bytes | LazyBytes


class LazyColumn(Sequence[T]):
    """Entries that stay in the worker's message until a slice of them is asked for."""

    def __init__(self, count: int, read: Callable[[slice], list[T]], first: list[T]) -> None:
        self._count, self._read, self._first = count, read, first

    def __len__(self) -> int:
        return len(self._first) + self._count

    def __getitem__(self, at: Any) -> Any:
        places, before = range(len(self))[at], len(self._first)
        if isinstance(places, int):
            return self[places : places + 1][0]
        rest = slice(max(0, places.start - before), max(0, places.stop - before))
        return self._first[places.start : places.stop] + self._read(rest)


def read_column(
    source: Any,
    read: Callable[[Any], list[T]],
    numbers_each: int = 1,
    *,
    first: Iterable[T] = (),
    start: int = 0,
) -> Sequence[T]:
    """`first`, and then what `read` makes of `source` from `start` on. A long one is lazy."""
    count = max(0, len(source) - start)
    if count * numbers_each <= PIECE_NUMBERS:
        return [*first, *read(source[start:])]
    return LazyColumn(count, lambda at: read(source[start + at.start : start + at.stop]), [*first])


def slices(count: int, numbers_each: int = 1) -> Iterator[slice]:
    """Cuts `count` items into runs that are quick to write."""
    step = max(1, PIECE_NUMBERS // max(1, numbers_each))
    return (slice(start, min(count, start + step)) for start in range(0, count, step))


def cut(data: bytes | bytearray | memoryview, end: int) -> Iterator[bytes]:
    for start in range(0, end, PIECE_BYTES):
        yield bytes(data[start : min(end, start + PIECE_BYTES)])


def in_multiples(pieces: Iterable[bytes], unit: int) -> Iterator[bytes]:
    """The same bytes, cut where base64 can be."""
    rest = b""
    for piece in pieces:
        piece = rest + piece
        end = len(piece) - len(piece) % unit
        rest = piece[end:]
        yield piece[:end]
    yield rest
