"""The simulator's logprobs. A token that was chosen by other means than rank moves to the front."""

import math

from tokenway_worker.job import LogprobsWanted, MaskMode, Sampling
from tokenway_worker.outputs import Row, Tokens
from tokenway_worker.simulator.hashing import fingerprint
from tokenway_worker.simulator.language import GRAIN, Language

_MAX_MASK_SIZE = 8


class Scorer:
    """In each call, `states[i]` is the hash of everything before `ids[i]`."""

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
