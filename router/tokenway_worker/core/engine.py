"""What a worker needs from an engine, and the events by which an engine reports its caches."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from tokenway_worker.core.generation import Generation
from tokenway_worker.core.job import Ability
from tokenway_worker.core.model_card import ModelCard
from tokenway_worker.core.outputs import Extras, Prefilled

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


class Sequence(Protocol):
    """One request inside an engine."""

    def uncached_tokens(self) -> int:
        """How much of the prompt is still to be computed."""

    def extras(self) -> Extras:
        """Asked at most once, after the request has finished or was aborted."""

    def release(self) -> None:
        """Called once, however the request ended."""


class SteppedSequence(Sequence, Protocol):
    """The worker takes it through its steps. It starts with `prefill`, or with `import_state`."""

    async def prefill(self) -> Prefilled:
        """Reads the prompt and picks the first token."""

    async def decode(self) -> None:
        """Extends the generation, which holds the first token, until it takes no more."""

    def export_state(self) -> bytes:
        """The prompt's KV cache, for the decode worker."""

    def import_state(self, state: bytes) -> None:
        """Takes a prefill worker's `export_state`. Raises ValueError if it does not fit."""


class WholeSequence(Sequence, ABC):
    """The engine runs it from start to end: it finds the stop, and meets a pair's other leg."""

    @abstractmethod
    async def run(self, on_prefilled: Callable[[Prefilled], None]) -> None:
        """Fills the generation."""

    @abstractmethod
    def abort(self) -> None:
        """Makes `run` return soon, with the engine's last output."""


class Engine(Protocol):
    abilities: frozenset[Ability]
    dp_size: int
    token_capacity: int
    """Of each rank."""
    kv_events: KvEvents | None
    has_own_bootstrap: bool
    """Whether the engine itself listens on a prefill worker's bootstrap port."""

    @property
    def card(self) -> ModelCard: ...

    @property
    def server_args(self) -> dict[str, Any]:
        """The engine's own settings, under SGLang's names. They outrank the worker's."""

    def admit(self, generation: Generation) -> SteppedSequence | WholeSequence:
        """Takes a request on, or raises RequestError."""

    async def flush_cache(self) -> bool:
        """Forgets every cached prefix. False if the engine is too busy to."""
