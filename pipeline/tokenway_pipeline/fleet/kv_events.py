"""Corrects a worker's cache model with the engine's own account of what it stores and evicts."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tokenway_pipeline.fleet.cache import BYTES_PER_TOKEN, CacheModel, Cursor, tokens_in


class Stored(NamedTuple):
    """Pages that follow each other. A page is the engine's block, and has the engine's hash."""

    parent: int | None
    pages: Sequence[int]
    page_size: int
    data: bytes  # their ids, packed
    adapter: str = ""
    salt: str = ""


class Removed(NamedTuple):
    pages: Sequence[int]


class Cleared(NamedTuple):
    pass


KvEvent = Stored | Removed | Cleared


class KvBatch(NamedTuple):
    rank: int
    number: int
    events: Sequence[KvEvent]


class _Run(NamedTuple):
    start: Cursor
    pages: Sequence[int]
    page_size: int
    data: bytes

    def after(self, page: int) -> Cursor:
        end = (self.pages.index(page) + 1) * self.page_size * BYTES_PER_TOKEN
        return self.start.advance(self.data[:end])[1]


class CacheMirror:
    """Translates one rank's pages into the index's blocks, which need not be of their size."""

    def __init__(self, cache: CacheModel) -> None:
        self._cache = cache
        self._last_number: int | None = None
        self._runs: dict[int, _Run] = {}  # by each of their pages
        self._keys: dict[int, list[int]] = {}  # of the blocks that end in a page

    def apply(self, batch: KvBatch) -> None:
        if self._last_number is not None and batch.number != self._last_number + 1:
            self._clear()  # What was missed may have evicted anything.
        self._last_number = batch.number
        for event in batch.events:
            match event:
                case Stored():
                    self._store(event)
                case Removed(pages):
                    for page in pages:
                        self._runs.pop(page, None)
                        self._cache.remove(self._keys.pop(page, ()))
                case Cleared():
                    self._clear()

    def _store(self, event: Stored) -> None:
        # An engine that reports no evictions must not fill the router's memory.
        if len(self._runs) * event.page_size > 2 * self._cache.capacity:
            self._runs, self._keys = {}, {}
        if event.parent is None:
            start = Cursor.start(event.adapter, event.salt)
        elif parent_run := self._runs.get(event.parent):
            start = parent_run.after(event.parent)
        else:  # Its beginning was stored unheard. What the router sent still stands for it.
            return
        run = _Run(start, array("q", event.pages), event.page_size, event.data)
        self._runs.update(dict.fromkeys(event.pages, run))
        keys, _ = start.advance(event.data)
        for count, key in enumerate(keys, start.blocks + 1):
            page = event.pages[(tokens_in(count) - start.tokens - 1) // event.page_size]
            if key not in (ending_here := self._keys.setdefault(page, [])):
                ending_here.append(key)
        self._cache.add(keys, start.blocks)

    def _clear(self) -> None:
        self._runs, self._keys = {}, {}
        self._cache.clear()
