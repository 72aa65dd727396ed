"""Keeps requests in the router while their workers are full, and lets the short ones go first.

An engine prefills in order of arrival, so a request's place can be changed only before it is sent.
"""

import asyncio
import heapq
import itertools
import math
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokenway_pipeline.base.clock import Clock
from tokenway_pipeline.fleet import Pool, Worker

# For a worker that does not say how much it prefills in one step.
DEFAULT_BATCH_TOKENS = 4096
# A request is overtaken only by those that arrive within this many times its own prefill's length.
PATIENCE = 4
# A worker that joins, or comes back, is noticed within the longer pause.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
# Among peers, room is a little more than a batch for an overdue request, and less for one with
# time to spare. So of those that head their lines, the most urgent sees it first.
_BATCHES_FOR_URGENCY = 0.125
# Peers that get a burst at one moment would all choose the same idle worker. So a long prefill
# first waits this share of its own time, and the shorter ones choose first.
_STAGGER = 0.02
_LONG_PREFILL_SECONDS = 0.05


def is_long_prefill(tokens: int, pool: Pool) -> bool:
    return tokens > _LONG_PREFILL_SECONDS * pool.prefill_speed.tokens_per_second


def seconds_until_room(workers: Sequence[Worker], now: float, batches: float = 1.0) -> float:
    """Until one of them has no more than so many batches to prefill. 0 if one has room now."""
    soonest = math.inf if workers else 0.0
    for worker in workers:
        backlog, batch = worker.backlog, worker.profile.prefill_batch or DEFAULT_BATCH_TOKENS
        seconds = backlog.busy_until - now - batches * batch / backlog.tokens_per_second
        if seconds <= 0 or not worker.load:
            return 0.0
        soonest = min(soonest, seconds)
    return soonest


class _Waiter(NamedTuple):
    deadline: float
    number: int
    turn: asyncio.Future[None]
    candidates: Callable[[], Sequence[Worker]]


@dataclass(slots=True)
class _Line:
    waiters: list[_Waiter] = field(default_factory=list)  # a heap
    released: _Waiter | None = None  # The next one waits until this one has been charged.
    timer: asyncio.Handle | None = None


class Holding:
    def __init__(self, clock: Clock, *, among_peers: bool) -> None:
        self._clock = clock
        self._among_peers = among_peers
        # One for each set of workers, so that nobody waits behind a request for other workers.
        self._lines: dict[Hashable, _Line] = {}
        self._numbers = itertools.count()

    @property
    def count(self) -> int:
        return sum(not w.turn.done() for line in self._lines.values() for w in line.waiters)

    def must_wait(self, workers: Sequence[Worker], now: float) -> bool:
        has_line = bool(self._lines) and tuple(workers) in self._lines
        return has_line or seconds_until_room(workers, now) > 0

    @asynccontextmanager
    async def turn(
        self, candidates: Callable[[], Sequence[Worker]], prefill_seconds: float
    ) -> AsyncIterator[None]:
        """Waits for the request's turn. It must be placed inside the block."""
        deadline = self._clock.time() + PATIENCE * prefill_seconds
        if self._among_peers:
            await asyncio.sleep(_STAGGER * prefill_seconds)
        key = tuple(candidates())
        line = self._lines.setdefault(key, _Line())
        turn = asyncio.get_running_loop().create_future()
        waiter = _Waiter(deadline, next(self._numbers), turn, candidates)
        heapq.heappush(line.waiters, waiter)
        try:
            self._advance(key)
            await turn
            yield
        finally:
            turn.cancel()
            if line.released is waiter:
                line.released = None
            self._advance(key)

    def look_again(self) -> None:
        """A worker's queue has become shorter."""
        for key in list(self._lines):
            self._advance(key)

    def _seconds_until_turn(self, first: _Waiter) -> float:
        now = self._clock.time()
        urgency = math.asinh(now - first.deadline) if self._among_peers else 0.0
        return seconds_until_room(first.candidates(), now, 1 + _BATCHES_FOR_URGENCY * urgency)

    def _advance(self, key: Hashable) -> None:
        line = self._lines.get(key)
        if line is None or line.released is not None:
            return
        if line.timer is not None:
            line.timer.cancel()
        while line.waiters and line.waiters[0].turn.done():
            heapq.heappop(line.waiters)
        if not line.waiters:
            del self._lines[key]
        elif seconds := self._seconds_until_turn(line.waiters[0]):
            pause = min(max(seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            line.timer = self._clock.call_later(pause, partial(self._advance, key))
        else:
            line.released = heapq.heappop(line.waiters)
            line.released.turn.set_result(None)
