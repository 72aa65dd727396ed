"""A tiktoken file, as Kimi ships it.

The file holds only the ranks. The special tokens are in tokenizer_config.json, and the pattern that
splits a text is in the model's own Python code, which is read for it and never run.
"""

import ast
import base64
import re
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from tokenway_pipeline.model.files import (
    MissingExtraError,
    ModelFileError,
    read_added_tokens,
    read_special_tokens,
    read_text,
)
from tokenway_pipeline.model.packed_ids import PackedIds

_CODE_FILES = "tokenization_*.py"
_KIMI_FILE = "tiktoken.model"
_KIMI_RESERVED_IDS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        _WORD % f"{_UPPER}*{_LOWER}+",
        _WORD % f"{_UPPER}+{_LOWER}*",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
# tiktoken's regex runs out of stack on a long enough run, so Kimi's own code cuts at this length.
_LONGEST_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_LONGEST_RUN},}}|(?<!\s)\s{{{_LONGEST_RUN},}}")
_HALF = _LONGEST_RUN // 2
_HALF_RUN = re.compile(rf"\S{{{_HALF}}}|\s{{{_HALF}}}")


class TiktokenVocabulary:
    def __init__(self, path: Path) -> None:
        try:
            import tiktoken
        except ImportError:
            raise MissingExtraError(path, "tiktoken") from None
        # tiktoken's own loader keeps a copy by the path, and would miss a changed file.
        lines = map(str.split, filter(None, read_text(path).splitlines()))
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if not all(bytes([byte]) in ranks for byte in range(256)):
            raise ModelFileError(f"{path} lacks a token for some bytes")
        listed = read_added_tokens(path.parent)
        reserved = range(len(ranks), len(ranks) + _KIMI_RESERVED_IDS * (path.name == _KIMI_FILE))
        self.added_tokens: dict[int, str] = {i: f"<|reserved_token_{i}|>" for i in reserved}
        self.added_tokens |= {token_id: token["content"] for token_id, token in listed.items()}
        self.special_ids = {
            i for i in self.added_tokens if i not in listed or listed[i].get("special")
        }
        self._ids = {token: token_id for token_id, token in self.added_tokens.items()}
        self.literal_tokens: Collection[str] = self._ids
        named = read_special_tokens(path.parent)
        self.special_ids |= {self._ids[token] for token in named.values() if token in self._ids}
        if "eos_token" in named and named["eos_token"] not in self._ids:
            raise ModelFileError(
                f"{path}: `added_tokens_decoder` in tokenizer_config.json must give the ids of the "
                f"special tokens, and lacks {named['eos_token']}"
            )
        self.named_tokens: Mapping[str, str] = {}
        self._inner = tiktoken.Encoding(
            path.name, pat_str=_find_pattern(path), mergeable_ranks=ranks, special_tokens=self._ids
        )
        self.size = self._inner.n_vocab

    def id_of(self, token: str) -> int | None:
        return self._ids.get(token)

    def encode(self, text: str, add_special_tokens: bool) -> PackedIds:
        """These models put no token before or after a text."""
        ids = array("I")
        for stretch in split_long_runs(text):
            ids.extend(self._inner.encode(stretch, allowed_special="all"))
        return ids

    def may_cut(self, text: str) -> bool:
        """A long run is split by the count from its start, across any special tokens."""
        return not _may_have_long_run(text)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        hidden = self.special_ids if skip_special_tokens else ()
        return b"".join(self.piece(i) for i in ids if i not in hidden).decode(errors="replace")

    def piece(self, token_id: int) -> bytes:
        try:
            return self._inner.decode_single_token_bytes(token_id)
        except KeyError:  # Embedding tables are often padded past the vocabulary.
            return b""


def split_long_runs(text: str) -> Iterator[str]:
    start = 0
    for run in _LONG_RUN.finditer(text) if _may_have_long_run(text) else ():
        for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
            yield text[start:cut]
            start = cut
    yield text[start:]


def _may_have_long_run(text: str) -> bool:
    """Any such run covers one of these stretches, and in prose each is ruled out at once."""
    return len(text) > _LONGEST_RUN and any(
        _HALF_RUN.match(text, start) for start in range(0, len(text), _HALF)
    )


def _find_pattern(path: Path) -> str:
    for code in sorted(path.parent.glob(_CODE_FILES)):
        for node in ast.walk(ast.parse(read_text(code))):
            if isinstance(node, ast.Assign) and (pattern := _assigned_pattern(node)):
                return pattern
    if path.name != _KIMI_FILE:
        raise ModelFileError(f"{path}: no {_CODE_FILES} beside it has `pat_str` as a constant")
    return _KIMI_PATTERN


def _assigned_pattern(node: ast.Assign) -> str | None:
    if not ast.unparse(node.targets[0]).lower().endswith("pat_str"):
        return None
    match node.value:
        case ast.Constant(str(pattern)):
            return pattern
        case ast.Call(ast.Attribute(ast.Constant(str(between)), "join"), [ast.List() as parts]):
            return between.join(ast.literal_eval(parts))
    return None
