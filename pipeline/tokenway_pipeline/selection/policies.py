"""Policies score the workers that could serve a job. The lowest score wins."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tokenway_pipeline.fleet import Lineup, Worker
from tokenway_pipeline.selection.query import Query


class Chooser(ABC):
    """A policy as selection sees it. The default one finds its worker without scoring them all."""

    # Whether the router keeps track of the workers' caches, queues and KV load for it.
    uses_estimates = True
    # Whether requests wait in the router, short ones first, while every worker has a full batch.
    holds_requests = False

    @abstractmethod
    def choose_among(self, query: Query, workers: Lineup) -> Worker:
        """There are two or more."""

    def picked(self, query: Query, worker: Worker) -> None:  # noqa: B027
        """For a policy that remembers its choices. It also hears of those with one candidate."""


class Policy(Chooser):
    @abstractmethod
    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        """One score for each worker. A tie goes to the one that has waited longest for its turn."""

    def choose_among(self, query: Query, workers: Lineup) -> Worker:
        own = list(workers)  # A user's policy might change it, and the next job gets the same.
        return own[winner(own, list(self.score(query, own)))]


def winner(workers: Sequence[Worker], scores: Sequence[float]) -> int:
    """The place of the lowest score."""
    if len(scores) != len(workers):
        raise ValueError(f"the policy gave {len(scores)} scores for {len(workers)} workers")
    lowest = min(scores)
    if scores.count(lowest) == 1:
        return scores.index(lowest)
    turns = [
        w.last_picked if s == lowest else math.inf for w, s in zip(workers, scores, strict=True)
    ]
    return turns.index(min(turns))


class RoundRobin(Policy):
    uses_estimates = False

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        return [0] * len(workers)


class Random(Policy):
    uses_estimates = False

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        return [random.random() for _ in workers]


class LeastLoad(Policy):
    uses_estimates = False

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        return [worker.requests for worker in workers]


class PowerOfTwo(Policy):
    """Of two workers drawn at random, the one with fewer tokens in use."""

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        drawn = random.sample(workers, 2)
        return [worker.kv_tokens if worker in drawn else math.inf for worker in workers]


@dataclass(frozen=True)
class CacheAware(Policy):
    """sglang-router's rule: the longest match, unless it is short or the load is uneven."""

    cache_threshold: float
    balance_abs_threshold: int
    balance_rel_threshold: float

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        loads = [worker.load for worker in workers]
        least, most = min(loads), max(loads)
        if most - least > self.balance_abs_threshold and most > least * self.balance_rel_threshold:
            return loads
        cached = query.cached_tokens(workers)
        longest = max(cached)
        if longest <= self.cache_threshold * query.prompt_tokens:
            return loads
        return [
            load if tokens == longest else math.inf
            for load, tokens in zip(loads, cached, strict=True)
        ]
