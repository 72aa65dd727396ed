"""The prefix index: for each worker, the blocks that its cache is thought to hold."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence

from tokenway_pipeline.estimates.blocks import block_sizes

# For a worker that does not say how large its cache is.
DEFAULT_CAPACITY = 1_000_000


class CacheModel:
    """Drops the least recently used block first, as the engines do."""

    __slots__ = ("blocks", "capacity", "generation", "tokens")

    def __init__(self) -> None:
        self.blocks: OrderedDict[int, int] = OrderedDict()  # each one's tokens, by its key
        self.capacity = DEFAULT_CAPACITY
        self.tokens = 0
        self.generation = 0  # how often it has been cleared

    def count_held(self, keys: Sequence[int]) -> int:
        """Of a prompt's blocks. A cache that has one has those before it, so it is bisected."""
        blocks = self.blocks
        if not keys or keys[0] not in blocks:
            return 0
        return bisect_left(keys, True, 1, key=lambda key: key not in blocks)

    def add(self, keys: Sequence[int], first_block: int = 0) -> None:
        blocks, tokens = self.blocks, self.tokens
        sizes = block_sizes(first_block, len(keys))
        # Last block first, so that a sequence is evicted from its end.
        for key, size in zip(reversed(keys), reversed(sizes), strict=True):
            if key in blocks:
                blocks.move_to_end(key)
            else:
                blocks[key] = size
                tokens += size
        while tokens > self.capacity:
            tokens -= blocks.popitem(False)[1]
        self.tokens = tokens

    def adopt(self, older: Mapping[int, int]) -> None:
        """Puts another model's blocks behind its own."""
        own, self.blocks = self.blocks, OrderedDict(older)
        for key, size in own.items():
            self.blocks[key] = size
            self.blocks.move_to_end(key)
        self.tokens = sum(self.blocks.values())
        self.add(())  # Evicts what does not fit.

    def remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.tokens -= self.blocks.pop(key, 0)

    def clear(self) -> None:
        self.blocks.clear()
        self.tokens = 0
        self.generation += 1
