"""A `tokenizer.json`, on `tokenizers` 0.2x and 1.x alike."""

import re
from array import array
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from tokenway_pipeline.model.files import read_added_tokens
from tokenway_pipeline.model.packed_ids import PackedIds, from_numpy

COMPILES = hasattr(tokenizers.Tokenizer, "compile")
_SHORT_CHARS = 1024
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class JsonVocabulary:
    def __init__(self, path: Path) -> None:
        self._inner = inner = _open(path, list(read_added_tokens(path.parent).values()))
        self.size: int = inner.get_vocab_size()
        added = inner.added_tokens if COMPILES else inner.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_ids: set[int] = {i for i, token in added.items() if token.special}
        self.literal_tokens: Collection[str] = [
            token.content for token in added.values() if not (token.normalized or token.single_word)
        ]
        self.named_tokens: Mapping[str, str] = {}
        self._anchor = self.encode("a", False).tolist()
        self._anchor_length = len(self.decode(self._anchor, False))

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._inner.token_to_id(token)
        return token_id

    def encode(self, text: str, add_special_tokens: bool) -> PackedIds:
        if COMPILES:
            encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
            if len(text) > _SHORT_CHARS:
                return from_numpy(np.from_dlpack(encoding.ids_dlpack))
        else:
            # Unlike `encode`, this computes no offsets and lets go of the GIL.
            [encoding] = self._inner.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        return array("I", encoding.ids)

    def may_cut(self, text: str) -> bool:
        return True

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        text: str = self._inner.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def piece(self, token_id: int) -> bytes:
        token: str | None = self._inner.id_to_token(token_id)
        if token is None:  # Embedding tables are often padded past the vocabulary.
            return b""
        # Behind an anchor, since SentencePiece drops the space of a text's first token.
        anchored = self.decode([*self._anchor, token_id], False)
        text = anchored[self._anchor_length :]
        if "\ufffd" in text:
            if byte := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(byte[1])
            if all(char in _BYTE_OF_CHAR for char in token):
                return bytes(_BYTE_OF_CHAR[char] for char in token)
        return text.encode()


def _open(path: Path, added_tokens: list[dict[str, Any]]) -> Any:
    """Load without the padding or truncation that some files carry over from training."""
    library: Any = tokenizers
    inner = library.Tokenizer.from_file(str(path))
    # Some models list a token only in tokenizer_config.json. One that is known keeps its id.
    inner.add_tokens(
        [
            library.AddedToken(
                token["content"], **{f: token[f] for f in _TOKEN_FLAGS if f in token}
            )
            for token in added_tokens
        ]
    )
    if not COMPILES:
        inner.no_padding()
        inner.no_truncation()
        return inner
    inner.padding = inner.truncation = None
    # Splitting one prompt over threads costs more CPU than it saves time.
    library.set_max_threads(1)
    return inner.compile()


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 upwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = sorted(set(range(256)).difference(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + rank): byte for rank, byte in enumerate(others)
    }


_BYTE_OF_CHAR = _byte_level_alphabet()
