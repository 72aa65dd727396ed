"""The prefix index: for each worker, the blocks that its cache is thought to hold."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tokenway_pipeline.estimates.blocks import block_sizes, tokens_in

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

    def remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.tokens -= self.blocks.pop(key, 0)

    def clear(self) -> None:
        self.blocks.clear()
        self.tokens = 0
        self.generation += 1


def cached_tokens(keys: Sequence[int], caches: Sequence[CacheModel]) -> list[int]:
    """How much of the prompt each cache holds.

    A cache that has a block has those before it, so all the caches are searched by halves at once.
    """
    found = [0] * len(caches)
    if not keys:
        return found
    first, held = keys[0], [cache.blocks for cache in caches]
    # Each group's caches hold from `low` to `high` blocks.
    groups = [([i for i, blocks in enumerate(held) if first in blocks], 1, len(keys))]
    while groups:
        members, low, high = groups.pop()
        while members and low < high:
            middle = (low + high + 1) // 2
            key = keys[middle - 1]
            if deeper := [i for i in members if key in held[i]]:
                groups.append((deeper, middle, high))
                members = [i for i in members if key not in held[i]]
            high = middle - 1
        tokens = tokens_in(low)
        for i in members:
            found[i] = tokens
    return found
