"""The data-parallel ranks: each one's prefix cache and timing, and which one takes a request.

They spend the time that a real engine would. Deadlines add up, so that late timers do not.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count, cycle, takewhile
from time import monotonic

import numpy as np

from tokenway_worker.core.engine import Cleared, KvEvent, KvEvents, Removed, Stored
from tokenway_worker.core.job import Job
from tokenway_worker.engines.simulator.model import Hashes
from tokenway_worker.engines.simulator.settings import SimulatorSettings
from tokenway_worker.errors import RefusalError

_TOKENS_PER_UNTIMED_STEP = 512
# A process that was frozen goes on at its usual pace, not in a burst.
_MAX_CATCH_UP_SECONDS = 0.1

Advance = Callable[[int], bool]
"""Generates up to so many tokens, and says whether the request is over."""


class PrefillQueue:
    """Prefills one prompt at a time, by priority and then in order of arrival."""

    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []  # a heap
        self._numbers = count()
        self._is_busy = False
        self._free_at = 0.0

    async def run(self, seconds: Callable[[], float], priority: float, place: "BatchPlace") -> None:
        """`seconds` is asked when the turn comes, since earlier prompts change what is cached."""
        start = monotonic()
        if self._is_busy:
            await self._wait_for_turn(priority)
        self._is_busy, end = True, self._free_at
        try:
            if await place.take():
                start = monotonic()
            end = max(start, self._free_at) + seconds()
            if (remaining := end - monotonic()) > 0:
                await asyncio.sleep(remaining)
        finally:
            self._free_at = min(end, monotonic())
            self._pass_turn_on()

    async def _wait_for_turn(self, priority: float) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heappush(self._waiting, (-priority, next(self._numbers), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._pass_turn_on()
            raise

    def _pass_turn_on(self) -> None:
        while self._waiting:
            if not (turn := heappop(self._waiting)[2]).cancelled():
                turn.set_result(None)
                return
        self._is_busy = False


class BatchPlace:
    """One request's place among those that a rank may run at once."""

    def __init__(self, places: asyncio.Semaphore | None) -> None:
        self._places = places
        self._is_taken = False

    async def take(self) -> bool:
        """Whether it had to wait."""
        if self._places is None or self._is_taken:
            return False
        must_wait = self._places.locked()
        self._is_taken = await self._places.acquire()
        return must_wait

    def free(self) -> None:
        if self._places is not None and self._is_taken:
            self._is_taken = False
            self._places.release()


class DecodeBatch:
    """Gives every running request one token a step, from a single timer."""

    def __init__(self, step_seconds: Callable[[int], float]) -> None:
        """`step_seconds` is given the number of running requests."""
        self._step_seconds = step_seconds
        self._members: dict[asyncio.Future[None], Advance] = {}
        self._loop_task: asyncio.Task[None] | None = None

    async def run(self, advance: Advance) -> None:
        done = asyncio.get_running_loop().create_future()
        self._members[done] = advance
        if self._loop_task is None:
            self._loop_task = asyncio.create_task(self._step_forever())
        try:
            await done
        finally:
            del self._members[done]
            if not self._members:
                self._loop_task.cancel()
                self._loop_task = None

    async def _step_forever(self) -> None:
        due = monotonic()
        while True:
            seconds = self._step_seconds(len(self._members))
            now = monotonic()
            due = max(due, now - _MAX_CATCH_UP_SECONDS) + seconds if seconds else now
            await asyncio.sleep(due - now)
            for done, advance in self._members.items():
                if not done.done() and advance(1 if seconds else _TOKENS_PER_UNTIMED_STEP):
                    done.set_result(None)


class PrefixCache:
    """Which prefixes a real engine would still hold: whole blocks, least recently used out first.

    A block's key is the hash of the whole sequence up to that block's end, and of a salt.
    """

    def __init__(
        self, block_size: int, capacity_tokens: int, publish: Callable[[list[KvEvent]], None] | None
    ) -> None:
        self._block_size = block_size
        self._capacity = capacity_tokens // block_size
        self._publish = publish
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, hashes: Hashes, salt: int) -> int:
        return self._hits(self._keys(hashes, salt)) * self._block_size

    def add(self, tokens: list[int], hashes: Hashes, salt: int, lora: str | None = None) -> None:
        keys, size = self._keys(hashes, salt), self._block_size
        hits = self._hits(keys)
        # Last block first, so that a sequence is evicted from its end, as from a radix tree.
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        excess = len(self._blocks) - self._capacity
        evicted = [self._blocks.popitem(last=False)[0] for _ in range(excess)]
        if self._publish and hits < len(keys):
            parent = keys[hits - 1] if hits else None
            stored = Stored(parent, keys[hits:], tokens[hits * size : len(keys) * size], lora)
            self._publish([stored, Removed(evicted)] if evicted else [stored])

    def clear(self) -> None:
        self._blocks.clear()
        if self._publish:
            self._publish([Cleared()])

    def _hits(self, keys: list[int]) -> int:
        return len(list(takewhile(self._blocks.__contains__, keys)))

    def _keys(self, hashes: Hashes, salt: int) -> list[int]:
        salted = hashes[self._block_size - 1 :: self._block_size] ^ np.uint64(salt)
        keys: list[int] = salted.view(np.int64).tolist()  # Events carry them signed.
        return keys


class Rank:
    def __init__(self, number: int, settings: SimulatorSettings, events: KvEvents | None) -> None:
        self.number = number
        publish = partial(events.publish, number) if events else None
        self.cache = PrefixCache(settings.page_size, settings.max_total_tokens, publish)
        self.prefill_queue = PrefillQueue()
        most = settings.max_running_requests
        self.batch_places = asyncio.Semaphore(most) if most else None
        self.batch = DecodeBatch(settings.step_seconds)


class Ranks:
    def __init__(self, settings: SimulatorSettings, events: KvEvents | None) -> None:
        self.all = [Rank(number, settings, events) for number in range(settings.dp_size)]
        self._follow_room = settings.load_balance_method == "follow_bootstrap_room"
        self._in_turn = cycle(self.all)

    def pick(self, job: Job) -> Rank:
        if self._follow_room and job.bootstrap:
            rank = self.all[job.bootstrap.room % len(self.all)]
            if job.dp_rank not in (None, rank.number):
                # A real decode worker would look for the cache at the room's rank, in vain.
                raise RefusalError(
                    "bootstrap_room", f"belongs to rank {rank.number}, not to {job.dp_rank}"
                )
            return rank
        return next(self._in_turn) if job.dp_rank is None else self.all[job.dp_rank]
