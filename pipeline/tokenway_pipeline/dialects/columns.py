"""What the writers of JSON replies share: columns that grow, and the names of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import TypeVar

from msgspec import Raw, Struct

from tokenway_pipeline.base.json import encode, lazy_array
from tokenway_pipeline.base.lazy_bytes import PIECE_BYTES, LazyBytes, cut
from tokenway_pipeline.model.tokenizer import Tokenizer, TokenTable
from tokenway_pipeline.ports.engine import Logprobs

# What OpenAI writes for a token that cannot occur, since JSON has no infinity.
LOWEST_LOGPROB = -9999.0
DONE = b"data: [DONE]\n\n"
_MOST_SAMPLES_AT_ONCE = 64

T = TypeVar("T")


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

    def take(self, *, keep: bool = False) -> Raw | LazyBytes:
        if len(self._buffer) > PIECE_BYTES:
            return self._take_lazily(keep)
        taken = Raw(bytes(self._buffer))
        if not keep:
            del self._buffer[1:-1]
        return taken

    def _take_lazily(self, keep: bool) -> LazyBytes:
        """What comes later changes only the last byte, so nothing need be copied now."""
        buffer = self._buffer
        if not keep:
            self._buffer = buffer[:1] + buffer[-1:]
        return LazyBytes(cut(buffer, len(buffer) - 1), [bytes(buffer[-1:])])


def one_for_each(samples: Sequence[T], write: Callable[[T], object]) -> list[object] | LazyBytes:
    """The array of a whole reply's samples. Those of a large batch are written as they are sent."""
    if len(samples) <= _MOST_SAMPLES_AT_ONCE:
        return list(map(write, samples))
    return lazy_array([write(sample)] for sample in samples)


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


class _Candidate(Struct, gc=False):
    token: str
    logprob: float
    bytes: Raw


class LogprobEntry(_Candidate, gc=False):
    top_logprobs: list[_Candidate]


def logprob_entries(
    logprobs: Logprobs, tokenizer: Tokenizer, *, with_top: bool = True
) -> list[LogprobEntry]:
    """As OpenAI's chat and responses give them."""
    labels = token_labels(tokenizer)
    text, byte_values = labels.text, labels.byte_values
    tops = logprobs.top[: len(logprobs.ids)] if with_top else []
    rows = zip_longest(logprobs.values, logprobs.ids, tops)
    return [
        LogprobEntry(
            text[token_id],
            max(LOWEST_LOGPROB, value),
            byte_values[token_id],
            [
                _Candidate(text[i], max(LOWEST_LOGPROB, v), byte_values[i])
                for v, i in zip(*(top or ((), ())), strict=False)
            ],
        )
        for value, token_id, top in rows
        if value is not None and token_id is not None
    ]
