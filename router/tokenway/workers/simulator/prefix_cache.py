"""Which prefixes a real engine would still hold: whole blocks, least recently used out first."""

from collections import OrderedDict
from itertools import takewhile

from tokenway.workers.simulator.hashing import Hashes


class PrefixCache:
    """A block's key is the hash of the whole sequence up to that block's end."""

    def __init__(self, block_size: int, capacity_tokens: int) -> None:
        self._block_size = block_size
        self._capacity = capacity_tokens // block_size
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, hashes: Hashes) -> int:
        hits = takewhile(self._blocks.__contains__, self._keys(hashes))
        return len(list(hits)) * self._block_size

    def add(self, hashes: Hashes) -> None:
        # Last block first, so that a sequence is evicted from its end, as from a radix tree.
        for key in reversed(self._keys(hashes)):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()

    def _keys(self, hashes: Hashes) -> list[int]:
        keys: list[int] = hashes[self._block_size - 1 :: self._block_size].tolist()
        return keys
