"""A worker reduced to its timing: an LRU cache, a prefill queue and a bounded decode batch."""

import asyncio
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from tokenway_replay.settings import ReplaySettings
from tokenway_replay.trace import Record


class EngineModel:
    def __init__(self, settings: ReplaySettings) -> None:
        self._settings = settings
        self._cache: OrderedDict[Hashable, None] = OrderedDict()
        self._prefill_turn = asyncio.Lock()
        # Decoding is worked out only when a request joins or leaves, not step by step.
        self._steps = self._counted_at = 0.0
        self._batch: list[tuple[float, int, asyncio.Future[None]]] = []  # a heap, by last step
        self._numbers = itertools.count()
        self._timer: asyncio.Handle | None = None
        self._running = self._used_tokens = 0
        self._one_ended = asyncio.Event()

    def load(self) -> dict[str, int]:
        return {"num_running_reqs": self._running, "num_used_tokens": self._used_tokens}

    async def prefill(self, record: Record) -> int:
        """Gives the tokens that were cached. Only whole blocks are, and never the last token."""
        size = self._settings.block_size
        async with self._prefill_turn:
            await self._take_room(record.input_length + record.output_length)
            usable = record.hash_ids[: (record.input_length - 1) // size]
            cached = size * len(list(itertools.takewhile(self._cache.__contains__, usable)))
            uncached = record.input_length - cached
            await asyncio.sleep(uncached / self._settings.prefill_tokens_per_second)
            self._store(record.hash_ids[: record.input_length // size])
        return cached

    async def decode(self, record: Record) -> None:
        steps, size = max(0, record.output_length - 1), self._settings.block_size
        done = asyncio.get_running_loop().create_future()
        self._count_steps()
        heapq.heappush(self._batch, (self._steps + steps, next(self._numbers), done))
        self._time_next_end()
        await done
        self._running -= 1
        self._used_tokens -= record.input_length + record.output_length
        self._one_ended.set()
        # A trace does not say which later prompt holds this output, so it only takes up room.
        prompt = record.hash_ids[: record.input_length // size]
        more = (record.input_length + steps) // size - len(prompt)
        self._store([*prompt, *(object() for _ in range(more))])

    async def _take_room(self, tokens: int) -> None:
        """A running request has memory for all its tokens, and shares none."""
        most, memory = self._settings.max_running_requests, self._settings.cache_tokens
        while self._running and (self._running == most or self._used_tokens + tokens > memory):
            self._one_ended.clear()
            await self._one_ended.wait()
        self._running += 1
        self._used_tokens += tokens

    def _store(self, blocks: Sequence[Hashable]) -> None:
        for block in reversed(blocks):
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) * self._settings.block_size > self._settings.cache_tokens:
            self._cache.popitem(last=False)

    def _step_seconds(self) -> float:
        settings = self._settings
        return settings.decode_step_seconds + len(self._batch) * settings.decode_seconds_per_request

    def _count_steps(self) -> None:
        now = asyncio.get_running_loop().time()
        self._steps += (now - self._counted_at) / self._step_seconds()
        self._counted_at = now

    def _time_next_end(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._batch:
            seconds = (self._batch[0][0] - self._steps) * self._step_seconds()
            self._timer = asyncio.get_running_loop().call_later(seconds, self._end_first)

    def _end_first(self) -> None:
        self._count_steps()
        if not (done := heapq.heappop(self._batch)[2]).done():
            done.set_result(None)
        self._time_next_end()
