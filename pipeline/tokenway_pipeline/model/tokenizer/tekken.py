"""Mistral's `tekken.json`, through mistral-common."""

import re
from array import array
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from tokenway_pipeline.model.files import MissingExtraError, ModelFileError
from tokenway_pipeline.model.packed_ids import PackedIds
from tokenway_pipeline.model.tokenizer.tiktoken_file import split_long_runs


class EncodedText(str):
    """A prompt that comes with its ids, since its text does not tell `[INST]` from a user's."""

    ids: PackedIds

    @classmethod
    def of(cls, text: str, ids: Sequence[int]) -> Self:
        encoded = cls(text)
        encoded.ids = array("I", ids)
        return encoded


def open_tekken(path: Path) -> Any:
    """mistral-common's `InstructTokenizer`. The vocabulary and the chat format share one."""
    return _open(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _open(path: Path, _changed_at: int) -> Any:
    try:
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    except ImportError:
        raise MissingExtraError(path, "mistral") from None
    try:
        return MistralTokenizer.from_file(path).instruct_tokenizer
    except Exception as error:  # The library checks a file with `assert`.
        raise ModelFileError(f"cannot load {path}: {error!r}") from error


class TekkenVocabulary:
    def __init__(self, path: Path) -> None:
        self._inner = inner = open_tekken(path).tokenizer
        self.size: int = inner.n_words
        self.special_ids = set(range(inner.num_special_tokens))
        self.added_tokens: dict[int, str] = {i: inner.id_to_piece(i) for i in self.special_ids}
        self.named_tokens: Mapping[str, str] = {
            "bos_token": self.added_tokens[inner.bos_id],
            "eos_token": self.added_tokens[inner.eos_id],
        }
        self._ids = {token: token_id for token_id, token in self.added_tokens.items()}
        self.literal_tokens: Collection[str] = self._ids
        self._special = re.compile(f"({'|'.join(map(re.escape, self._ids))})")

    def id_of(self, token: str) -> int | None:
        return self._ids.get(token)

    def encode(self, text: str, add_special_tokens: bool) -> PackedIds:
        """As in mistral-common, all is plain text, unless it is to bring its own special tokens."""
        ids = array("I", [self._inner.bos_id] if add_special_tokens else [])
        for index, part in enumerate([text] if add_special_tokens else self._special.split(text)):
            if index % 2:
                ids.append(self._ids[part])
            else:
                for stretch in split_long_runs(part):
                    ids.extend(self._inner.encode(stretch, bos=False, eos=False))
        return ids

    def may_cut(self, text: str) -> bool:
        return True

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        hidden = self.special_ids if skip_special_tokens else ()
        return b"".join(self.piece(i) for i in ids if i not in hidden).decode(errors="replace")

    def piece(self, token_id: int) -> bytes:
        if token_id in self.added_tokens:
            return self.added_tokens[token_id].encode()
        return self._inner.id_to_byte_piece(token_id) if token_id < self.size else b""
