"""Text to ids, and each id to its bytes, on `tokenizers` 0.2x and 1.x alike."""

import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import tokenizers

from tokenway_pipeline.model.files import (
    ModelFileError,
    read_added_tokens,
    read_eos_ids,
    read_special_tokens,
)
from tokenway_pipeline.model.packed_ids import PackedIds, from_numpy

_COMPILES = hasattr(tokenizers.Tokenizer, "compile")
_SHORT_CHARS = 1024
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

T = TypeVar("T")


class TokenTable(dict[int, T], Generic[T]):
    """A value for each id, worked out at its first use, so that starting costs nothing."""

    def __init__(self, compute: Callable[[int], T]) -> None:
        super().__init__()
        self._compute = compute

    # Tables are told apart by identity, so that one can be the key to another.
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __missing__(self, token_id: int) -> T:
        value = self[token_id] = self._compute(token_id)
        return value


class Tokenizer:
    # Text up to this length is encoded in about a millisecond.
    QUICK_CHARS = 32_768 if _COMPILES else 2_048

    def __init__(self, inner: Any, named_tokens: Mapping[str, str], eos_ids: set[int]) -> None:
        self._inner = inner
        self.named_tokens = named_tokens
        self.size: int = inner.get_vocab_size()
        added = inner.added_tokens if _COMPILES else inner.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_tokens: dict[int, str] = {
            token_id: token.content
            for token_id, token in added.items()
            if token.special or token.content in named_tokens.values()
        }
        eos_id = inner.token_to_id(named_tokens.get("eos_token", ""))
        self.eos_ids = frozenset(eos_ids if eos_id is None else eos_ids | {eos_id})
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(inner.decode(self._anchor, skip_special_tokens=False))
        self.pieces = TokenTable(self._find_piece)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise ModelFileError(f"{folder} has no tokenizer.json")
        added_tokens = read_added_tokens(folder)
        try:
            inner = _open(path, added_tokens)
        except Exception as error:  # The library raises bare `Exception`.
            raise ModelFileError(f"cannot load {path}: {error}") from error
        return cls(inner, read_special_tokens(folder), read_eos_ids(folder))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.encode_packed(text, add_special_tokens=add_special_tokens).tolist()

    def encode_packed(self, text: str, *, add_special_tokens: bool) -> PackedIds:
        if _COMPILES:
            encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
            if len(text) > _SHORT_CHARS:
                return from_numpy(np.from_dlpack(encoding.ids_dlpack))
        else:
            # Unlike `encode`, this computes no offsets and lets go of the GIL.
            [encoding] = self._inner.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        return array("I", encoding.ids)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        """The text of a sequence that starts with these ids."""
        text: str = self._inner.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def piece(self, token_id: int) -> bytes:
        """What this id adds in the middle of a text. It can be part of a character."""
        return self.pieces[token_id]

    def _find_piece(self, token_id: int) -> bytes:
        token: str | None = self._inner.id_to_token(token_id)
        if token is None:  # Embedding tables are often padded past the vocabulary.
            return b""
        # Behind an anchor, since SentencePiece drops the space of a text's first token.
        anchored = self.decode([*self._anchor, token_id], skip_special_tokens=False)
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
    if not _COMPILES:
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
