"""Policies that keep the requests with one routing key on one worker."""

import random
from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.selection.policies import Policy
from tokenway_pipeline.selection.query import Query

_MAX_KEYS = 1_000_000


class ConsistentHashing(Policy):
    """Rendezvous hashing: every router agrees, and a worker that leaves moves only its own keys."""

    uses_estimates = False

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        if query.routing_key is None:
            return [worker.load for worker in workers]
        key = _digest(query.routing_key)
        return [int.from_bytes(_digest(f"{w.url}@{w.dp_rank}", key)) for w in workers]


class Manual(Policy):
    """A key stays where it was first sent for as long as that worker is there, whoever joins."""

    uses_estimates = False

    def __init__(self, assignment_mode: str, max_idle_seconds: float) -> None:
        self._mode = assignment_mode
        self._max_idle = max_idle_seconds
        # The key's worker and its last use, least recent first. A pair's key has two entries.
        self._assigned: OrderedDict[tuple[bytes, bool], tuple[Worker, float]] = OrderedDict()
        self._key_counts: Counter[Worker] = Counter()

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        self._forget_idle_keys(query.now)
        if query.routing_key is not None:
            own, _ = self._assigned.get(_slot(query.routing_key, workers[0]), (None, 0))
            if own in workers:
                return [worker is not own for worker in workers]
        if self._mode == "min_load":
            return [worker.load for worker in workers]
        if self._mode == "min_group":
            return [self._key_counts[worker] for worker in workers]
        return [random.random() for _ in workers]

    def picked(self, query: Query, worker: Worker) -> None:
        if query.routing_key is not None:
            self._forget_idle_keys(query.now)
            slot = _slot(query.routing_key, worker)
            self._forget(slot)
            self._assigned[slot] = (worker, query.now)
            self._key_counts[worker] += 1

    def _forget_idle_keys(self, now: float) -> None:
        while self._assigned:
            slot, (_, used) = next(iter(self._assigned.items()))
            if len(self._assigned) < _MAX_KEYS and now - used < self._max_idle:
                return
            self._forget(slot)

    def _forget(self, slot: tuple[bytes, bool]) -> None:
        if entry := self._assigned.pop(slot, None):
            self._key_counts[entry[0]] -= 1
            if not self._key_counts[entry[0]]:
                del self._key_counts[entry[0]]


def _slot(routing_key: str, worker: Worker) -> tuple[bytes, bool]:
    return _digest(routing_key), worker.role is Role.DECODE


def _digest(text: str, key: bytes = b"") -> bytes:
    return blake2b(text.encode(errors="surrogateescape"), digest_size=12, key=key).digest()
