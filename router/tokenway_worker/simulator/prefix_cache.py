"""Which prefixes a real engine would still hold: whole blocks, least recently used out first."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import takewhile

import numpy as np

from tokenway_worker.kv_events import Cleared, KvEvent, Removed, Stored
from tokenway_worker.simulator.hashing import Hashes


class PrefixCache:
    """A block's key is the hash of the whole sequence up to that block's end, and of a salt."""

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
