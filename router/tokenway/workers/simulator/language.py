"""The simulator's stand-in for a model: from a sequence's hash, the next token and its logprobs.

A hash picks a place in a list of words. The word there ranks first, the words after it follow, and
the rest of the vocabulary comes last. A token that was chosen by other means moves to the front.
"""

import re
from collections.abc import Container
from itertools import islice

import numpy as np

from tokenway.workers.job import LogprobsWanted
from tokenway.workers.model_card import ModelCard
from tokenway.workers.outputs import Row, Tokens

_WORD_PATTERNS = (re.compile(rb" [a-z]{3,}"), re.compile(rb" ?[A-Za-z]+"))
_MIN_WORDS, _MAX_WORDS = 16, 2000
# Every logprob is a small multiple of this, so that float32 carries it exactly.
_GRAIN = 2.0**-12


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
        self._gap_at_rank: list[float] = (np.round(gaps / _GRAIN) * _GRAIN).tolist()

    def next_token(self, state: int) -> int:
        # Ending by chance, not by count, lets a resumed reply end where the unbroken one does.
        if self._mean_reply_tokens and (state >> 40) % self._mean_reply_tokens == 0:
            return self._eos_ids[0]
        return self._words[(state >> 32) % len(self._words)]

    def best_token_outside(self, state: int, banned: Container[int]) -> int:
        ranking = (self._token_ranked(state, rank) for rank in range(len(self._token_at)))
        return next((token for token in ranking if token not in banned), self.next_token(state))

    def score_output(self, states: list[int], ids: list[int], wanted: LogprobsWanted) -> Tokens:
        """`states[i]` is the hash of everything before `ids[i]`."""
        tokens = Tokens(ids, [_best_logprob(state) for state in states])
        tokens.top = self._top_rows(states, ids, wanted.top_count)
        if selected := wanted.selected_ids:
            tokens.selected = [
                Row([self._logprob(state, chosen, token) for token in selected], selected)
                for state, chosen in zip(states, ids, strict=True)
            ]
        return tokens

    def score_prompt(self, states: list[int], ids: list[int], wanted: LogprobsWanted) -> Tokens:
        expected = [self.next_token(state) for state in states]
        logprobs = list(map(self._logprob, states, expected, ids))
        return Tokens(ids, logprobs, self._top_rows(states, expected, wanted.top_count))

    def _top_rows(self, states: list[int], chosen: list[int], count: int) -> list[Row]:
        if not count:
            return []
        rows = []
        for state, first in zip(states, chosen, strict=True):
            ranking = (self._token_ranked(state, rank) for rank in range(count))
            ids = [first, *(token for token in ranking if token != first)]
            best = _best_logprob(state)
            rows.append(Row([best - gap for gap in self._gap_at_rank[:count]], ids[:count]))
        return rows

    def _logprob(self, state: int, chosen: int, token: int) -> float:
        if token == chosen:
            return _best_logprob(state)
        rank = self._rank_of(state, token)
        was_overtaken = rank < self._rank_of(state, chosen)
        return _best_logprob(state) - self._gap_at_rank[rank + was_overtaken]

    def _token_ranked(self, state: int, rank: int) -> int:
        words = len(self._words)
        return self._token_at[((state >> 32) + rank) % words if rank < words else rank]

    def _rank_of(self, state: int, token: int) -> int:
        place, words = self._place_of[token], len(self._words)
        return (place - (state >> 32)) % words if place < words else place


def _best_logprob(state: int) -> float:
    return -0.5 - (state >> 52) * _GRAIN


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
