"""The simulator's stand-in for a model: from a sequence's hash, a ranking of the next tokens.

All that it knows of a sequence is a rolling 64-bit hash. That picks a place in a list of words. The
word there ranks first, the words after it follow, and the rest of the vocabulary comes last.
"""

import math
import re
from collections.abc import Container
from hashlib import blake2b
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from tokenway_worker.core.job import LogprobsWanted, MaskMode, Sampling
from tokenway_worker.core.model_card import ModelCard
from tokenway_worker.core.outputs import Row, Tokens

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


Hashes = NDArray[np.uint64]

_MODULUS = 1 << 64
_MASK = _MODULUS - 1
_MULTIPLIER = 0x9E3779B97F4A7C15
_INVERSE = pow(_MULTIPLIER, -1, _MODULUS)


def roll(state: int, token: int) -> int:
    """The hash of a sequence, from the hash of all but its last token. The empty one's is 0."""
    return (state + token + 1) * _MULTIPLIER & _MASK


def prefix_hashes(tokens: list[int], state: int = 0) -> Hashes:
    """`roll` after each token in turn, in closed form because prompts are long."""
    terms = np.array(tokens, np.uint64) + np.uint64(1)
    terms[:1] += np.uint64(state)
    powers = np.full(len(tokens), _MULTIPLIER, np.uint64).cumprod()
    inverse_powers = np.full(len(tokens), _INVERSE, np.uint64).cumprod()
    hashes: Hashes = (terms * inverse_powers).cumsum() * powers * np.uint64(_MULTIPLIER)
    return hashes


def spread(hashes: Hashes, count: int) -> NDArray[np.int64]:
    """For each hash, `count` unrelated numbers of 31 bits."""
    multipliers = np.full(count, _MULTIPLIER, np.uint64).cumprod()
    folded = hashes ^ (hashes >> np.uint64(32))
    numbers: Hashes = folded[:, None] * multipliers >> np.uint64(33)
    return numbers.view(np.int64)


def fingerprint(value: object) -> int:
    """64 bits that stand for a value, in every process alike."""
    return int.from_bytes(blake2b(repr(value).encode(), digest_size=8).digest())


_MAX_MASK_SIZE = 8


class Scorer:
    """Makes logprobs. A token that was chosen by other means than rank moves to the front.

    In each call, `states[i]` is the hash of everything before `ids[i]`.
    """

    def __init__(self, language: Language, weight_version: str) -> None:
        self._language = language
        self._version_bits = fingerprint(weight_version)

    def score_output(self, states: list[int], ids: list[int], wanted: LogprobsWanted) -> Tokens:
        return self._with_rows(Tokens(ids, list(map(self._best, states))), states, ids, wanted)

    def score_prompt(self, states: list[int], ids: list[int], wanted: LogprobsWanted) -> Tokens:
        expected = [self._language.next_token(state) for state in states]
        logprobs = list(map(self._logprob, states, expected, ids))
        return self._with_rows(Tokens(ids, logprobs), states, expected, wanted)

    def mask(self, state: int, chosen: int, sampling: Sampling, mode: MaskMode) -> Row:
        """The best few tokens, of a number that varies from one position to the next."""
        limit = min(sampling.top_k if sampling.top_k > 0 else _MAX_MASK_SIZE, _MAX_MASK_SIZE)
        row = self._top(state, chosen, 1 + (state >> 44) % limit if sampling.temperature else 1)
        total = round(math.log(sum(map(math.exp, row.values))) / GRAIN) * GRAIN
        values = [value - total for value in row.values]
        return Row(values if mode == "support" else values[:1], row.ids)

    def _with_rows(
        self, tokens: Tokens, states: list[int], leaders: list[int], wanted: LogprobsWanted
    ) -> Tokens:
        places = list(zip(states, leaders, strict=True))
        if wanted.top_count:
            tokens.top = [self._top(state, leader, wanted.top_count) for state, leader in places]
        if selected := wanted.selected_ids:
            tokens.selected = [
                Row([self._logprob(state, leader, token) for token in selected], selected)
                for state, leader in places
            ]
        return tokens

    def _top(self, state: int, leader: int, count: int) -> Row:
        gaps, best = self._language.gap_at_rank[:count], self._best(state)
        ranking = (self._language.token_ranked(state, rank) for rank in range(len(gaps)))
        ids = [leader, *(token for token in ranking if token != leader)]
        return Row([best - gap for gap in gaps], ids[: len(gaps)])

    def _logprob(self, state: int, leader: int, token: int) -> float:
        if token == leader:
            return self._best(state)
        rank = self._language.rank_of(state, token)
        was_overtaken = rank < self._language.rank_of(state, leader)
        return self._best(state) - self._language.gap_at_rank[rank + was_overtaken]

    def _best(self, state: int) -> float:
        return -0.5 - ((state ^ self._version_bits) >> 52) * GRAIN
