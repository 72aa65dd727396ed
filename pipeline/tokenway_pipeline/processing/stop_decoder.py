"""Turns ids into text as they come, and finds where the sample ends.

The result never depends on how the ids were cut into chunks: a sample ends at the first token
that completes a stop, as if the tokens had come one at a time.
"""

from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter

from tokenway_pipeline.base.limits import MAX_INT32
from tokenway_pipeline.model.tokenizer import Tokenizer, TokenTable
from tokenway_pipeline.ports.engine import Finish
from tokenway_pipeline.preparation.prepared import Sample, Stops


class StopDecoder:
    __slots__ = (
        "_bytes",
        "_first_bytes",
        "_held",
        "_keep_stop",
        "_least",
        "_most",
        "_partial",
        "_piece",
        "_plain_text",
        "_stop_ids",
        "count",
        "stop",
    )

    def __init__(self, sample: Sample) -> None:
        stops = sample.stops
        self._bytes = read_token_bytes(sample.model.tokenizer, stops)
        self._piece = self._bytes.table.__getitem__
        self._plain_text = self._bytes.plain_text
        self._first_bytes = self._bytes.first_bytes
        self._stop_ids = stops.token_ids
        self._keep_stop = stops.keep_stop
        self._least = sample.sampling.min_new_tokens
        most = sample.sampling.max_new_tokens
        self._most = MAX_INT32 if most is None else most
        self._held = b""  # might be the start of a stop string
        self._partial = b""  # the start of a character
        self.count = 0  # ids that belong to the sample, the stop's included
        self.stop: Finish | None = None

    def feed(self, ids: list[int]) -> str:
        """The text that is now safe to show. Ids past the end are not counted."""
        if len(ids) == 1 and not (self._held or self._partial) and self.count < self._most:
            text = self._plain_text[ids[0]]
            if text is not None and ids[0] not in self._stop_ids:
                self.count += 1
                return text
        if self.count + len(ids) > self._most:
            ids = ids[: self._most - self.count]
            self.stop = Finish("length")
        trimmed = 0
        if not self._stop_ids.isdisjoint(ids) and (at := self._find_stop_id(ids)) is not None:
            self.stop = Finish("stop", ids[at])
            trimmed = 0 if self._keep_stop else 1
            ids = ids[: at + 1 - trimmed]
        data = self._bytes.join(ids)
        taken = len(ids) + trimmed
        # Most tokens hold no byte that a stop string starts with.
        if self._held or (self._first_bytes and data.translate(None, self._first_bytes) != data):
            data, taken = self._match_strings(ids, self._held + data, taken)
        self.count += taken
        return self._to_text(data, final=False)

    def flush(self) -> str:
        """At the end: what was held back for a stop string that never came."""
        held, self._held = self._held, b""
        return self._to_text(held, final=True)

    def _find_stop_id(self, ids: list[int]) -> int | None:
        start = max(0, self._least - self.count)
        return next((i for i in range(start, len(ids)) if ids[i] in self._stop_ids), None)

    def _match_strings(self, ids: list[int], data: bytes, taken: int) -> tuple[bytes, int]:
        strings = self._bytes.stop_strings
        found = [(at, at + len(s), s) for s in strings if (at := data.find(s)) >= 0]
        if not found:
            safe = min(_unfinished_match(data, string) for string in strings)
            self._held = data[safe:]
            return data[:safe], taken
        token_ends = list(accumulate(map(len, map(self._piece, ids)), initial=len(self._held)))
        taken = bisect_left(token_ends, min(end for _, end, _ in found))
        start, end, string = min(match for match in found if match[1] <= token_ends[taken])
        self.stop = Finish("stop", strings[string])
        self._held = b""
        return data[: end if self._keep_stop else start], taken

    def _to_text(self, data: bytes, final: bool) -> str:
        for marker in self._bytes.markers:
            data = data.replace(marker, b"")
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        return text


def _unfinished_match(data: bytes, string: bytes) -> int:
    """Where the longest tail of `data` that begins `string` starts."""
    at = data.find(string[0], max(0, len(data) - len(string) + 1))
    while at >= 0 and not string.startswith(data[at:]):
        at = data.find(string[0], at + 1)
    return len(data) if at < 0 else at


@dataclass(frozen=True, slots=True)
class TokenBytes:
    """The bytes that the decoder reads for each id, and the stop strings in the same terms."""

    table: TokenTable[bytes]
    stop_strings: Mapping[bytes, str]  # to the string as the client wrote it
    first_bytes: bytes
    # Stand-ins for special tokens that are left out of the text, but that a stop string names.
    markers: tuple[bytes, ...]
    # An id's text, or None where it takes a closer look: it may begin a stop, or split a character.
    plain_text: TokenTable[str | None]
    seen: list[bytes | None]  # what `table` has given so far; a list is quicker to read

    def join(self, ids: list[int]) -> bytes:
        if len(ids) > 1:  # Else `itemgetter` gives no tuple.
            try:
                return b"".join(itemgetter(*ids)(self.seen))
            except (TypeError, IndexError):
                for token_id in filter(len(self.seen).__gt__, ids):
                    self.seen[token_id] = self.table[token_id]
        return b"".join(map(self.table.__getitem__, ids))


@lru_cache(maxsize=64)
def read_token_bytes(tokenizer: Tokenizer, stops: Stops) -> TokenBytes:
    strings = {string.encode(): string for string in stops.strings}
    markers: dict[int, bytes] = {}
    table = tokenizer.pieces
    if stops.skip_special_tokens:
        for token_id, token in _skipped_tokens(tokenizer, stops.format_markers).items():
            if named := [string for string in strings if token.encode() in string]:
                marker = markers[token_id] = _marker(len(markers))
                strings |= {s.replace(token.encode(), marker): strings[s] for s in named}
        table = _without_special_tokens(tokenizer, stops.format_markers, tuple(markers.items()))
    first_bytes = bytes(sorted({s[0] for s in strings}))
    plain_text = _plain_text(table, first_bytes)
    seen = _seen(table, tokenizer.size)
    return TokenBytes(table, strings, first_bytes, tuple(markers.values()), plain_text, seen)


@lru_cache(maxsize=16)
def _seen(_: TokenTable[bytes], size: int) -> list[bytes | None]:
    return [None] * size


@lru_cache(maxsize=16)
def _plain_text(table: TokenTable[bytes], first_bytes: bytes) -> TokenTable[str | None]:
    def text_of(token_id: int) -> str | None:
        piece = table[token_id]
        text = piece.decode(errors="replace")
        is_plain = "\ufffd" not in text and piece.translate(None, first_bytes) == piece
        return text if is_plain else None

    return TokenTable(text_of)


@lru_cache(maxsize=32)
def _skipped_tokens(tokenizer: Tokenizer, format_markers: tuple[str, ...]) -> dict[int, str]:
    return {
        token_id: token
        for token_id, token in tokenizer.special_tokens.items()
        if not any(token in marker for marker in format_markers)
    }


@lru_cache(maxsize=32)
def _without_special_tokens(
    tokenizer: Tokenizer, format_markers: tuple[str, ...], markers: tuple[tuple[int, bytes], ...]
) -> TokenTable[bytes]:
    table = TokenTable(tokenizer.piece)
    table.update(dict.fromkeys(_skipped_tokens(tokenizer, format_markers), b""))
    table.update(markers)
    return table


def _marker(number: int) -> bytes:
    """Made of bytes that UTF-8 never uses, so that no text can match a part of it."""
    digits = bytes(0xF5 + int(digit) for digit in f"{number:o}")
    return b"\xff\xfd" + digits + b"\xfe"
