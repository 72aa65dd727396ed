"""Holds the output to a constraint, with llguidance."""

import json
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, StructTag, grammar_from
from numpy.typing import NDArray

from tokenway_worker.errors import RefusalError
from tokenway_worker.job import Constraint
from tokenway_worker.model_card import ModelCard


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, constraint: Constraint, vocabulary: LLTokenizer, special: set[str]) -> None:
        self._kind = constraint.kind
        try:
            definition = _definition(constraint, special)
        except (ValueError, LookupError, TypeError, AssertionError) as error:
            raise RefusalError(self._kind, f"{type(error).__name__}: {error}") from None
        self._matcher = LLMatcher(vocabulary, definition, log_level=0)
        self._consumed = 0
        self._raise_if_broken()

    def allowed_after(self, output: list[int]) -> NDArray[np.bool_]:
        """For each id, whether it may come next. Where the grammar ends, only EOS may."""
        if not self._matcher.is_stopped():
            # On a decode worker, this includes the token that prefill drew.
            self._matcher.consume_tokens(output[self._consumed :])
            self._consumed = len(output)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).astype(bool)
        self._raise_if_broken()
        return allowed

    def _raise_if_broken(self) -> None:
        if self._matcher.is_error():
            # The message can quote the whole grammar, which is more than a gRPC status carries.
            raise RefusalError(self._kind, self._matcher.get_error()[:1000])


class Grammars:
    def __init__(self, card: ModelCard) -> None:
        self._card = card

    def compile(self, constraint: Constraint) -> Grammar:
        if self._card.tokenizer is None:
            raise RefusalError(constraint.kind, "needs a worker with a tokenizer")
        try:
            return Grammar(constraint, self._vocabulary, self._special_tokens)
        except ValueError as error:
            raise RefusalError(constraint.kind, f"the tokenizer does not fit: {error}") from None

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """From the file, so that the version of `tokenizers` does not matter."""
        card = self._card
        assert card.tokenizer_folder, "a tokenizer comes from a folder"
        source = (card.tokenizer_folder / "tokenizer.json").read_text(encoding="utf-8")
        return LLTokenizer(source, n_vocab=card.vocab_size, eos_token=list(card.eos_ids) or None)

    @cached_property
    def _special_tokens(self) -> set[str]:
        vocabulary = self._vocabulary
        ids = filter(vocabulary.is_special_token, range(vocabulary.vocab_size))
        return {vocabulary.decode_str([token]) for token in ids}


def _definition(constraint: Constraint, special: set[str]) -> str:
    if constraint.kind != "structural_tag":
        return grammar_from(constraint.kind, constraint.text)
    tag = json.loads(constraint.text)
    if "structures" not in tag:
        raise ValueError("llguidance takes only the form with `structures` and `triggers`")
    tags = [
        StructTag(
            trigger=next(
                filter(structure["begin"].startswith, tag["triggers"]), structure["begin"]
            ),
            begin=structure["begin"],
            grammar=structure["schema"],
            end=structure["end"],
        )
        for structure in tag["structures"]
    ]
    return StructTag.to_grammar(tags, assume_special=any(t.trigger in special for t in tags))
