"""Policies score the workers that could serve a job. The lowest score wins."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.selection.query import Query
from tokenway_pipeline.selection.room import can_run


class Policy(ABC):
    # Whether the router keeps track of the workers' caches, queues and KV load for it.
    uses_estimates = True
    # Whether requests wait in the router, short ones first, while every worker has a full batch.
    holds_requests = False

    @abstractmethod
    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        """One score for each worker. A tie goes to the one that has waited longest for its turn."""

    def picked(self, query: Query, worker: Worker) -> None:  # noqa: B027
        """For a policy that remembers its choices. It also hears of those with one candidate."""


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


# A token that is prefilled again also delays the requests behind it, and evicts another's.
UNCACHED_WEIGHT = 12
REQUEST_WEIGHT = 100
# Requests beyond the mean cost their square, so that a popular prefix spreads to more workers.
CROWDING_WEIGHT = 100
# Where a lower priority keeps every worker busy, waiting for a cached prefix is seldom worth it.
URGENT_UNCACHED_WEIGHT = 4
_FULL_WORKER_COST = 1e9


class Cost(Policy):
    holds_requests = True

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        if workers[0].role is Role.DECODE:
            return [worker.kv_tokens for worker in workers]
        if query.standing and query.standing.is_urgent(query.now):
            return _urgent_costs(query, workers)
        loads = [worker.load + worker.other_requests for worker in workers]
        mean = sum(loads) // len(loads)
        busyness = [
            queued + REQUEST_WEIGHT * load + CROWDING_WEIGHT * (load - mean) * (load - mean)
            if load > mean
            else queued + REQUEST_WEIGHT * load
            for queued, load in zip(query.queued_tokens(workers), loads, strict=True)
        ]
        # Only a worker with more of the prompt can beat the least busy, so the rest go unsearched.
        least_busy = winner(workers, busyness)
        places = [least_busy, *query.better_cached(workers[least_busy], workers)]
        prompt, scores = query.prompt_tokens, [math.inf] * len(workers)
        cached = query.cached_tokens([workers[place] for place in places])
        for place, tokens in zip(places, cached, strict=True):
            scores[place] = busyness[place] + UNCACHED_WEIGHT * (prompt - tokens)
        return scores


def _urgent_costs(query: Query, workers: Sequence[Worker]) -> list[float]:
    """Little but its own first token counts. The lower priority evens out the loads."""
    prompt = query.prompt_tokens
    return [
        queued
        + URGENT_UNCACHED_WEIGHT * (prompt - cached)
        + (0 if worker.role is Role.PREFILL or can_run(worker, prompt) else _FULL_WORKER_COST)
        for worker, queued, cached in zip(
            workers, query.queued_tokens(workers), query.cached_tokens(workers), strict=True
        )
    ]
