"""Keeps requests in the router while their workers are full, and lets the short ones go first.

An engine prefills in order of arrival, so a request's place can be changed only before it is sent.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokenway_pipeline.base.clock import Clock
from tokenway_pipeline.fleet import Pool, Worker
from tokenway_pipeline.selection.room import seconds_until_prefill
from tokenway_pipeline.traffic.queue import Claim, FairQueue, Turn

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
# A line does not see who passes it in another peer. After this long, its first is owed a turn.
_LONGEST_STANDSTILL_SECONDS = 30.0

# Seconds until there is room. It is given the time, a factor for the batches that may be queued,
# and whether the request is owed a turn whatever its priority.
UntilRoom = Callable[[float, float, bool], float]


def is_long_prefill(tokens: int, pool: Pool) -> bool:
    return tokens > _LONG_PREFILL_SECONDS * pool.prefill_speed.tokens_per_second


class Waiter(NamedTuple):
    released: asyncio.Future[None]
    until_room: UntilRoom


@dataclass(slots=True)
class _Line:
    moved_at: float
    queue: FairQueue[Waiter] = field(default_factory=FairQueue)
    released: Turn[Waiter] | None = None  # The next one waits until this one has been charged.
    timer: asyncio.Handle | None = None


class Holding:
    def __init__(self, clock: Clock, *, among_peers: bool) -> None:
        self._clock = clock
        self._among_peers = among_peers
        # One for each set of workers, so that nobody waits behind a request for other workers.
        # Among tenants, there is also one for each worker, of those that it was chosen for.
        self._lines: dict[Hashable, _Line] = {}

    @property
    def count(self) -> int:
        return sum(line.queue.count for line in self._lines.values())

    def must_wait(self, workers: Sequence[Worker], now: float) -> bool:
        has_line = bool(self._lines) and tuple(workers) in self._lines
        return has_line or seconds_until_prefill(workers, now) > 0

    def is_free(self, key: Hashable, until_room: UntilRoom) -> bool:
        return key not in self._lines and not until_room(self._clock.time(), 1.0, False)

    async def stagger(self, prefill_seconds: float) -> None:
        if self._among_peers:
            await asyncio.sleep(_STAGGER * prefill_seconds)

    @asynccontextmanager
    async def turn(
        self, key: Hashable, claim: Claim, deadline: float, until_room: UntilRoom
    ) -> AsyncIterator[Turn[Waiter]]:
        """Waits for the request's turn. It must take its room inside the block."""
        line = self._lines.get(key) or self._lines.setdefault(key, _Line(self._clock.time()))
        released = asyncio.get_running_loop().create_future()
        turn = line.queue.add(Waiter(released, until_room), claim, deadline)
        try:
            self._advance(key)
            await released
            yield turn
        finally:
            if turn.is_waiting:
                line.queue.remove(turn)
            if line.released is turn:
                line.released = None
            self._advance(key)

    def look_again(self) -> None:
        """A worker's queue has become shorter."""
        for key in list(self._lines):
            self._advance(key)

    def _seconds_until_turn(self, line: _Line, first: Turn[Waiter]) -> float:
        now, factor, is_owed = self._clock.time(), 1.0, line.queue.is_owed(first)
        if self._among_peers:
            is_owed |= now - line.moved_at > _LONGEST_STANDSTILL_SECONDS
            factor += _BATCHES_FOR_URGENCY * math.asinh(now - first.due)
        return first.waiter.until_room(now, factor, is_owed)

    def _advance(self, key: Hashable) -> None:
        line = self._lines.get(key)
        if line is None or line.released is not None:
            return
        if line.timer is not None:
            line.timer.cancel()
        queue = line.queue
        while queue.count and (first := queue.first()).waiter.released.cancelled():
            queue.remove(first)
        if not queue.count:
            del self._lines[key]
        elif seconds := self._seconds_until_turn(line, first):
            pause = min(max(seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            line.timer = self._clock.call_later(pause, partial(self._advance, key))
        else:
            queue.serve(first)
            line.released, line.moved_at = first, self._clock.time()
            first.waiter.released.set_result(None)
