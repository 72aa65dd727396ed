"""Policies that keep the requests with one routing key on one worker."""

import random
from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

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
        return _draws(query.routing_key, workers)


class Assignment(NamedTuple):
    worker: Worker
    moves: int  # how often the key has changed its worker
    used: float


class Manual(Policy):
    """A key stays where it was first sent for as long as that worker is there, whoever joins."""

    uses_estimates = False

    def __init__(self, assignment_mode: str, max_idle_seconds: float) -> None:
        self._mode = assignment_mode
        self._max_idle = max_idle_seconds
        self._key_counts: Counter[Worker] = Counter()
        # Least recently used first. A pair's key has two entries.
        self.assigned: OrderedDict[tuple[bytes, bool], Assignment] = OrderedDict()
        self.has_peers = False

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        self._forget_idle_keys(query.now)
        key = query.routing_key
        known = None if key is None else self.assigned.get(_slot(_digest(key), workers[0]))
        if known and known.worker in workers:
            return [worker is not known.worker for worker in workers]
        if self._mode == "min_load":
            return [worker.load for worker in workers]
        if self._mode == "min_group":
            return [self._key_counts[worker] for worker in workers]
        if self.has_peers and key is not None:  # Routers that meet a new key at once agree.
            return _draws(key, workers)
        return [random.random() for _ in workers]

    def picked(self, query: Query, worker: Worker) -> None:
        if query.routing_key is not None:
            slot = _slot(_digest(query.routing_key), worker)
            known = self.assigned.get(slot)
            moves = known.moves + (known.worker is not worker) if known else 0
            self._assign(slot, Assignment(worker, moves, query.now))

    def learn(self, digest: bytes, worker: Worker, moves: int, now: float) -> None:
        """Another router has used the key. Where the two differ, both come to the same winner."""
        slot = _slot(digest, worker)
        known = self.assigned.get(slot)
        if not known or _rank(worker, moves) >= _rank(known.worker, known.moves):
            self._assign(slot, Assignment(worker, moves, now))

    def assignment(self, routing_key: str, worker: Worker) -> tuple[bytes, int]:
        """The digest and the moves of a key that has just been sent to this worker."""
        digest = _digest(routing_key)
        return digest, self.assigned[_slot(digest, worker)].moves

    def _assign(self, slot: tuple[bytes, bool], assignment: Assignment) -> None:
        self._forget_idle_keys(assignment.used)
        self._forget(slot)
        self.assigned[slot] = assignment
        self._key_counts[assignment.worker] += 1

    def _forget_idle_keys(self, now: float) -> None:
        while self.assigned:
            slot, oldest = next(iter(self.assigned.items()))
            if len(self.assigned) < _MAX_KEYS and now - oldest.used < self._max_idle:
                return
            self._forget(slot)

    def _forget(self, slot: tuple[bytes, bool]) -> None:
        if known := self.assigned.pop(slot, None):
            self._key_counts[known.worker] -= 1
            if not self._key_counts[known.worker]:
                del self._key_counts[known.worker]


def _draws(routing_key: str, workers: Sequence[Worker]) -> list[int]:
    key = _digest(routing_key)
    return [int.from_bytes(_digest(f"{w.url}@{w.dp_rank}", key)) for w in workers]


def _rank(worker: Worker, moves: int) -> tuple[int, str, int]:
    return moves, worker.url, worker.dp_rank or 0


def _slot(digest: bytes, worker: Worker) -> tuple[bytes, bool]:
    return digest, worker.role is Role.DECODE


def _digest(text: str, key: bytes = b"") -> bytes:
    return blake2b(text.encode(errors="surrogateescape"), digest_size=12, key=key).digest()
