"""A JSON array or string that grows, and is encoded only once."""

from collections.abc import Sequence

from msgspec import Raw

from tokenway_pipeline.processing.choice import encode


class JsonColumn:
    """A cumulative stream repeats its whole output in each event. This keeps that to a copy."""

    __slots__ = ("_buffer", "_separator")

    def __init__(self, empty: bytes = b"[]") -> None:
        self._buffer = bytearray(empty)
        self._separator = b"," if empty == b"[]" else b""

    def extend(self, items: Sequence[object]) -> None:
        if items:
            self._buffer[-1:] = self._separator if len(self._buffer) > 2 else b""
            self._buffer += memoryview(encode(items))[1:]

    def take(self, *, keep: bool = False) -> Raw:
        taken = Raw(bytes(self._buffer))
        if not keep:
            del self._buffer[1:-1]
        return taken
