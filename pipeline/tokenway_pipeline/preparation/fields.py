"""Reads single fields of a body that is relayed, and so never parsed whole."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

_LONGEST_OPTION_BYTES = 1 << 20


class Fields:
    """A body's fields, still as JSON. A value of the wrong type is the worker's to refuse."""

    def __init__(self, raw: Mapping[str, Raw]) -> None:
        self.raw = raw

    def __getitem__(self, name: str) -> Any:
        raw = self.raw.get(name)
        if raw is None or len(raw) > _LONGEST_OPTION_BYTES:
            return None
        try:
            return msgspec.json.decode(raw)
        except (ValueError, RecursionError):
            return None

    def is_on(self, name: str) -> bool:
        value = self[name]
        return any(value) if isinstance(value, list) else bool(value)

    def is_set(self, name: str) -> bool:
        return name in self.raw and bytes(memoryview(self.raw[name])[:4]) != b"null"

    def items_of(self, name: str) -> list[Raw] | None:
        """The prompts of a batch, or None for a single prompt."""
        head = bytes(memoryview(self.raw.get(name, b""))[:256])
        if head[:1] == b"[" and head[1:].lstrip()[:1] in (b"[", b'"'):
            return msgspec.json.decode(self.raw[name], type=list[Raw])
        return None
