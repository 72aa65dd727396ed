"""The bytes that the stop decoder reads for each id, and the stop strings in the same terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter

from tokenway_pipeline.model.tokenizer import Tokenizer, TokenTable
from tokenway_pipeline.preparation.prepared import Stops


@dataclass(frozen=True, slots=True)
class TokenBytes:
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
