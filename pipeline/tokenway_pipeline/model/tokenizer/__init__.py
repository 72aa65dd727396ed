"""Text to ids, and each id to its bytes, from whichever file the model ships."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

from tokenway_pipeline.base.allowance import spend
from tokenway_pipeline.model.files import ModelFileError, read_eos_ids, read_special_tokens
from tokenway_pipeline.model.packed_ids import PackedIds
from tokenway_pipeline.model.tokenizer.kept_ids import KeptIds, Recurring
from tokenway_pipeline.model.tokenizer.overflow import check_overflow
from tokenway_pipeline.model.tokenizer.tekken import EncodedText, TekkenVocabulary
from tokenway_pipeline.model.tokenizer.tiktoken_file import TiktokenVocabulary
from tokenway_pipeline.model.tokenizer.tokenizer_json import COMPILES, JsonVocabulary

T = TypeVar("T")

_MICROSECONDS_PER_CHAR = 0.25 if COMPILES else 1


class Vocabulary(Protocol):
    size: int
    added_tokens: dict[int, str]
    special_ids: set[int]
    # The added tokens that are sought before a text is normalized, and inside words too.
    literal_tokens: Collection[str]
    named_tokens: Mapping[str, str]  # those that the file itself names

    def id_of(self, token: str) -> int | None: ...
    def encode(self, text: str, add_special_tokens: bool) -> PackedIds: ...
    def may_cut(self, text: str) -> bool:
        """Whether each stretch between its added tokens is encoded by itself."""

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str: ...
    def piece(self, token_id: int) -> bytes: ...


# The first that a folder has is taken.
_KINDS: Mapping[str, Callable[[Path], Vocabulary]] = {
    "tokenizer.json": JsonVocabulary,
    "tekken.json": TekkenVocabulary,
    "tiktoken.model": TiktokenVocabulary,
    "*.tiktoken": TiktokenVocabulary,
}


def _find_vocabulary(folder: Path) -> tuple[Path, Callable[[Path], Vocabulary]] | None:
    for pattern, kind in _KINDS.items():
        if paths := sorted(filter(Path.is_file, folder.glob(pattern))):
            return paths[0], kind
    return None


def _encode(vocabulary: Vocabulary, text: str, add_special_tokens: bool) -> PackedIds:
    spend(len(text) * _MICROSECONDS_PER_CHAR)
    return vocabulary.encode(text, add_special_tokens)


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
    QUICK_CHARS = 32_768 if COMPILES else 2_048

    def __init__(
        self, vocabulary: Vocabulary, named_tokens: Mapping[str, str], eos_ids: set[int]
    ) -> None:
        self._vocabulary = vocabulary
        self.named_tokens = named_tokens = {**vocabulary.named_tokens, **named_tokens}
        self.size = vocabulary.size
        self.added_tokens = vocabulary.added_tokens
        self.special_tokens = {
            token_id: token
            for token_id, token in self.added_tokens.items()
            if token_id in vocabulary.special_ids or token in named_tokens.values()
        }
        eos_id = vocabulary.id_of(named_tokens.get("eos_token", ""))
        self.eos_ids = frozenset(eos_ids if eos_id is None else eos_ids | {eos_id})
        self.pieces = TokenTable(vocabulary.piece)
        self._kept = KeptIds(
            partial(_encode, vocabulary, add_special_tokens=False),
            self.added_tokens.values(),
            vocabulary.literal_tokens,
            named_tokens.values(),
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        if (found := _find_vocabulary(folder)) is None:
            raise ModelFileError(f"{folder} has no tokenizer.json, tekken.json or tiktoken file")
        path, kind = found
        try:
            vocabulary = kind(path)
        except ModelFileError:
            raise
        except Exception as error:  # The libraries raise bare `Exception`, and assert.
            raise ModelFileError(f"cannot load {path}: {error}") from error
        return cls(vocabulary, read_special_tokens(folder), read_eos_ids(folder))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.encode_packed(text, add_special_tokens=add_special_tokens).tolist()

    def encode_packed(
        self,
        text: str,
        *,
        add_special_tokens: bool,
        most: int | None = None,
        recurring: Recurring | None = None,
    ) -> PackedIds:
        """May raise `TooManyTokensError` for a text that has far more than `most`."""
        if type(text) is EncodedText:
            return text.ids
        if most is not None and len(text) > most:
            encode = partial(_encode, self._vocabulary, add_special_tokens=add_special_tokens)
            check_overflow(text, most, encode, self.added_tokens.values())
        if recurring and not add_special_tokens and self._vocabulary.may_cut(text):
            return self._kept.encode(text, recurring)
        return _encode(self._vocabulary, text, add_special_tokens)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        """The text of a sequence that starts with these ids."""
        return self._vocabulary.decode(ids, skip_special_tokens)

    def piece(self, token_id: int) -> bytes:
        """What this id adds in the middle of a text. It can be part of a character."""
        return self.pieces[token_id]
