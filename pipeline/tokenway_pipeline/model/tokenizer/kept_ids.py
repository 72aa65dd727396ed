"""Keeps the ids of a chat's earlier turns, so that only what a turn adds is tokenized.

A tokenizer first finds the added tokens in a text, and then encodes each stretch between them by
itself. So a prompt can be cut at a *marker*: an added token that is found wherever its text stands.
A piece runs from one marker to another and includes both, because a marker can swallow the space
beside it, and a tokenizer can treat the start of a text in a way of its own. Neighbours thus share
one marker, and one id.

A piece is looked up by its whole text. Nothing is assumed of how a template renders a history.
"""

import re
import sys
from array import array
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tokenway_pipeline.base.sized_cache import SizedCache
from tokenway_pipeline.model.packed_ids import PackedIds

MOST_BYTES = 64 << 20
# A shorter piece would cost about as much to find as to encode.
SHORTEST_PIECE_CHARS = 512
_ENTRY_BYTES = 320  # for its two tuples, and its place in the table
_ID_BYTES = array("I").itemsize


class Recurring(NamedTuple):
    """Says of a text that later ones will probably repeat parts of it."""

    template: str  # The tokens that this spells out, or can use by name, are tried as markers.
    salt: str = ""  # How long a request takes must tell nothing of those with another salt.


class _Markers:
    def __init__(self, tokens: list[str]) -> None:
        self._pattern = re.compile("|".join(map(re.escape, tokens)))
        self._initial = tokens[0][0] if len({token[0] for token in tokens}) == 1 else ""

    def search(self, text: str, start: int) -> re.Match[str] | None:
        # Looking for one character passes over prose many times as fast as the pattern does.
        start = text.find(self._initial, start)
        return self._pattern.search(text, start) if start >= 0 else None


class KeptIds:
    def __init__(
        self,
        encode: Callable[[str], PackedIds],
        added: Collection[str],
        literal: Collection[str],
        named: Collection[str],
    ) -> None:
        """Only the `literal` ones of the `added` tokens can be markers."""
        self._encode = encode
        self._added, self._literal, self._named = added, literal, named
        self._markers: dict[str, _Markers | None] = {}
        self._pieces: SizedCache[tuple[str, str], bytes] = SizedCache(MOST_BYTES)

    def encode(self, text: str, recurring: Recurring) -> PackedIds:
        template, salt = recurring
        if template not in self._markers:
            self._markers[template] = self._find_markers(template)
        if (markers := self._markers[template]) is None or len(text) <= SHORTEST_PIECE_CHARS:
            return self._encode(text)
        ids = array("I")
        for piece in _cut(text, markers):
            if (packed := self._pieces.get(key := (salt, piece))) is None:
                packed = self._encode(piece).tobytes()
                size = _ENTRY_BYTES + sum(map(sys.getsizeof, (salt, piece, packed)))
                self._pieces.put(key, packed, size)
            del ids[-1:]  # the marker with which this piece begins
            ids.frombytes(packed)
        return ids

    def _find_markers(self, template: str) -> _Markers | None:
        """Not all that would do, since a search for thousands of them is slow."""
        listed = "".join(f"{token}\0" for token in self._added)
        markers = [
            token
            for token in self._literal
            if (token in template or token in self._named)
            and _stands_alone(token, listed)
            and len(self._encode(token)) == 1
        ]
        return _Markers(markers) if markers else None


def _stands_alone(token: str, listed: str) -> bool:
    """Whether no match of any added token, its own included, can take in its first character."""
    return (
        token.isprintable()
        and token == token.strip()
        and listed.count(token) == 1
        and not any(f"{token[:length]}\0" in listed for length in range(1, len(token)))
    )


def _cut(text: str, markers: _Markers) -> Iterator[str]:
    """A cut depends only on the text before it, so a longer chat is cut in the same places."""
    start = 0
    while found := markers.search(text, start + SHORTEST_PIECE_CHARS):
        yield text[start : found.end()]
        start = found.start()
    yield text[start:]
