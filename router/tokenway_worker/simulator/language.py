"""The simulator's stand-in for a model: from a sequence's hash, a ranking of the next tokens.

A hash picks a place in a list of words. The word there ranks first, the words after it follow, and
the rest of the vocabulary comes last.
"""

import re
from collections.abc import Container
from itertools import islice

import numpy as np

from tokenway_worker.model_card import ModelCard

_WORD_PATTERNS = (re.compile(rb" [a-z]{3,}"), re.compile(rb" ?[A-Za-z]+"))
_MIN_WORDS, _MAX_WORDS = 16, 2000
# Every logprob is a small multiple of this, so that float32 carries it exactly.
GRAIN = 2.0**-12


class Language:
    def __init__(self, card: ModelCard, mean_reply_tokens: int | None) -> None:
        self._eos_ids = card.eos_ids
        self._mean_reply_tokens = mean_reply_tokens
        self._words = _pick_words(card)
        others = np.setdiff1d(np.arange(card.vocab_size), self._words).tolist()
        self._token_at: list[int] = self._words + others
        self._place_of: list[int] = np.argsort(self._token_at).tolist()
        # Probability falls with the square of the rank, and so sums to less than 1.
        gaps = 2 * np.log1p(np.arange(card.vocab_size))
        self.gap_at_rank: list[float] = (np.round(gaps / GRAIN) * GRAIN).tolist()

    def next_token(self, state: int) -> int:
        # Ending by chance, not by count, lets a resumed reply end where the unbroken one does.
        if self._mean_reply_tokens and (state >> 40) % self._mean_reply_tokens == 0:
            return self._eos_ids[0]
        return self._words[(state >> 32) % len(self._words)]

    def best_token_outside(self, state: int, banned: Container[int]) -> int:
        ranking = (self.token_ranked(state, rank) for rank in range(len(self._token_at)))
        return next((token for token in ranking if token not in banned), self.next_token(state))

    def token_ranked(self, state: int, rank: int) -> int:
        words = len(self._words)
        return self._token_at[((state >> 32) + rank) % words if rank < words else rank]

    def rank_of(self, state: int, token: int) -> int:
        place, words = self._place_of[token], len(self._words)
        return (place - (state >> 32)) % words if place < words else place


def _pick_words(card: ModelCard) -> list[int]:
    """Common whole words if the tokenizer has enough of them, since low ids are frequent tokens."""
    ordinary = [token for token in range(card.vocab_size) if token not in card.eos_ids]
    if tokenizer := card.tokenizer:
        known = [token for token in ordinary if token < tokenizer.size]
        for pattern in _WORD_PATTERNS:
            matches = (token for token in known if pattern.fullmatch(tokenizer.piece(token)))
            if len(words := list(islice(matches, _MAX_WORDS))) >= _MIN_WORDS:
                return words
    return ordinary[:_MAX_WORDS]
