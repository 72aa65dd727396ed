"""Tells subscribers what enters and leaves the prefix caches."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

_MAX_UNREAD_BATCHES = 10_000


class Stored(NamedTuple):
    parent_key: int | None
    keys: list[int]
    tokens: list[int]
    """Those of all the blocks, which are of one size."""
    lora: str | None = None


class Removed(NamedTuple):
    keys: list[int]


class Cleared(NamedTuple):
    pass


KvEvent = Stored | Removed | Cleared


class Batch(NamedTuple):
    rank: int
    number: int
    events: list[KvEvent]


class KvEvents:
    """Keeps no history. Each rank numbers its batches from 0, whether or not anyone listens."""

    def __init__(self, loses_batch: Callable[[], bool]) -> None:
        self.subscribers: set[asyncio.Queue[Batch | None]] = set()
        self._loses_batch = loses_batch
        self._published: Counter[int] = Counter()

    def publish(self, rank: int, events: list[KvEvent]) -> None:
        batch = Batch(rank, self._published[rank], events)
        self._published[rank] += 1
        if self._loses_batch():
            return
        for queue in list(self.subscribers):
            queue.put_nowait(batch)
            if queue.qsize() >= _MAX_UNREAD_BATCHES:
                self.cut_off(queue)

    @contextmanager
    def subscribe(self) -> Iterator[asyncio.Queue[Batch | None]]:
        """A None in the queue says that the batches after it are lost."""
        queue: asyncio.Queue[Batch | None] = asyncio.Queue()
        self.subscribers.add(queue)
        try:
            yield queue
        finally:
            self.subscribers.discard(queue)

    def cut_off(self, queue: asyncio.Queue[Batch | None]) -> None:
        self.subscribers.remove(queue)
        queue.put_nowait(None)
