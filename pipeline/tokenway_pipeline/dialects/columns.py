"""What the writers of JSON replies share: columns that grow, and the names of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec import Raw

from tokenway_pipeline.base.json import encode
from tokenway_pipeline.model.tokenizer import Tokenizer, TokenTable

# What OpenAI writes for a token that cannot occur, since JSON has no infinity.
LOWEST_LOGPROB = -9999.0
DONE = b"data: [DONE]\n\n"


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


@dataclass(frozen=True, slots=True)
class TokenLabels:
    text: TokenTable[str]  # a part of a character reads as U+FFFD
    distinct_text: TokenTable[str]  # a part of a character reads as `bytes:\xe2\x80`
    byte_values: TokenTable[Raw]


@lru_cache(maxsize=32)
def token_labels(tokenizer: Tokenizer) -> TokenLabels:
    piece = tokenizer.piece
    return TokenLabels(
        text=TokenTable(lambda token_id: piece(token_id).decode(errors="replace")),
        distinct_text=TokenTable(lambda token_id: _distinct_text(piece(token_id))),
        byte_values=TokenTable(lambda token_id: Raw(encode(list(piece(token_id))))),
    )


def _distinct_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
