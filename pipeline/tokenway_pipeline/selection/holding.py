"""Keeps requests in the router while their workers are full, and lets the short ones go first.

An engine prefills in order of arrival, so a request's place can be changed only before it is sent.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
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


class Holding:
    def __init__(self, clock: Clock, *, among_peers: bool) -> None:
        self._clock = clock
        self._among_peers = among_peers
        # One for each set of workers, so that nobody waits behind a request for other workers.
        # Among tenants, there is also one for each worker, of those that it was chosen for.
        self._lines: dict[Hashable, _Line] = {}
        self._released: Turn[Waiter] | None = None  # The next waits until this has been charged.
        self._timer: asyncio.Handle | None = None

    @property
    def count(self) -> int:
        return sum(line.queue.count for line in self._lines.values())

    def must_wait(self, workers: Sequence[Worker], now: float) -> bool:
        has_line = bool(self._lines) and tuple(workers) in self._lines
        return has_line or seconds_until_prefill(workers, now) > 0

    def is_free(self, key: Hashable, until_room: UntilRoom) -> bool:
        if self._released is not None or key in self._lines:
            return False
        return not until_room(self._clock.time(), 1.0, False)

    async def stagger(self, prefill_seconds: float) -> None:
        if self._among_peers:
            await asyncio.sleep(_STAGGER * prefill_seconds)

    @asynccontextmanager
    async def turn(
        self, key: Hashable, claim: Claim, deadline: float, until_room: UntilRoom
    ) -> AsyncIterator[Turn[Waiter]]:
        """Waits for the request's turn. After the block, it must take its room at once."""
        line = self._lines.get(key) or self._lines.setdefault(key, _Line(self._clock.time()))
        released = asyncio.get_running_loop().create_future()
        turn = line.queue.add(Waiter(released, until_room), claim, deadline)
        try:
            if line.queue.first() is turn:
                self.look_again()
            await released
            yield turn
        finally:
            if turn.is_waiting:
                line.queue.remove(turn)
            if self._released is turn:
                self._released = None
            if not line.queue.count and self._lines.get(key) is line:
                del self._lines[key]
            asyncio.get_running_loop().call_soon(self.look_again)

    def look_again(self) -> None:
        """A worker may have room. The highest priority gets it, and then the stillest line."""
        if self._released is not None or not self._lines:
            return
        if self._timer is not None:
            self._timer.cancel()
        firsts = [(line.queue.first(), line) for line in self._lines.values() if line.queue.count]
        pause = _LONGEST_PAUSE
        for first, line in sorted(firsts, key=lambda each: (each[0].level, each[1].moved_at)):
            if first.waiter.released.cancelled():
                continue  # It is about to leave, and then looks again.
            if not (seconds := self._seconds_until_turn(line, first)):
                line.queue.serve(first)
                self._released, line.moved_at = first, self._clock.time()
                first.waiter.released.set_result(None)
                return
            pause = min(pause, max(seconds, _SHORTEST_PAUSE))
        self._timer = self._clock.call_later(pause, self.look_again)

    def _seconds_until_turn(self, line: _Line, first: Turn[Waiter]) -> float:
        now, factor, is_owed = self._clock.time(), 1.0, line.queue.is_owed(first)
        if self._among_peers:
            is_owed |= now - line.moved_at > _LONGEST_STANDSTILL_SECONDS
            factor += _BATCHES_FOR_URGENCY * math.asinh(now - first.due)
        return first.waiter.until_room(now, factor, is_owed)
