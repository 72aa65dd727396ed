"""The blocks of prompts that a worker is thought to hold.

A block's key stands for it and for all before it. Routers tell each other these keys, so they
must be the same in every process and release.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from xxhash import xxh3_64_intdigest

from tokenway_pipeline.fleet.block_index import BlockIndex

# An id takes four bytes, and a token of text about as many.
BYTES_PER_TOKEN = 4
# Small blocks at the start let short prompts match. Large ones after it keep long prompts cheap.
_SMALL_BLOCK, _LARGE_BLOCK = 64, 512
_SMALL_COUNT = _LARGE_BLOCK // _SMALL_BLOCK


def tokens_in(blocks: int) -> int:
    """The length of a prompt's first so many blocks."""
    if blocks <= _SMALL_COUNT:
        return blocks * _SMALL_BLOCK
    return (blocks - _SMALL_COUNT + 1) * _LARGE_BLOCK


def block_sizes(first: int, count: int) -> list[int]:
    small = max(0, min(count, _SMALL_COUNT - first))
    return [_SMALL_BLOCK] * small + [_LARGE_BLOCK] * (count - small)


def pack(ids: Sequence[int]) -> bytes:
    return array("I", ids).tobytes()


class Cursor(NamedTuple):
    """A place in a token sequence, from which the cutting can go on."""

    key: int  # of the last whole block
    blocks: int
    rest: bytes  # what follows that block

    @classmethod
    def start(cls, adapter: str = "", salt: str = "") -> Self:
        """Engines share no prefix between LoRA adapters, or between cache salts."""
        names = f"{len(adapter)}:{adapter}{salt}".encode(errors="surrogatepass")
        return cls(xxh3_64_intdigest(names), 0, b"")

    @property
    def tokens(self) -> int:
        return tokens_in(self.blocks) + len(self.rest) // BYTES_PER_TOKEN

    def advance(self, data: bytes | memoryview) -> "tuple[list[int], Cursor]":
        """The keys of the blocks that `data` completes, and the place after it."""
        key, blocks, data = self.key, self.blocks, (self.rest + data if self.rest else data)
        keys: list[int] = []
        start = 0
        while True:
            size = _SMALL_BLOCK if blocks < _SMALL_COUNT else _LARGE_BLOCK
            end = start + size * BYTES_PER_TOKEN
            if end > len(data):
                return keys, Cursor(key, blocks, bytes(data[start:]))
            key = xxh3_64_intdigest(data[start:end], key)
            keys.append(key)
            start, blocks = end, blocks + 1


# For a worker that does not say how large its cache is.
DEFAULT_CAPACITY = 1_000_000


class CacheModel:
    """Drops the least recently used block first, as the engines do."""

    __slots__ = ("blocks", "capacity", "generation", "index", "tokens")

    def __init__(self) -> None:
        self.blocks: OrderedDict[int, int] = OrderedDict()  # each one's tokens, by its key
        self.capacity = DEFAULT_CAPACITY
        self.tokens = 0
        self.generation = 0  # how often it has been cleared
        self.index: BlockIndex | None = None

    def move_to(self, index: BlockIndex | None) -> None:
        if self.index:
            self.index.remove(self, self.blocks)
        self.index = index
        if index:
            index.add(self, self.blocks)

    def count_held(self, keys: Sequence[int]) -> int:
        """Of a prompt's blocks. A cache that has one has those before it, so it is bisected."""
        blocks = self.blocks
        if not keys or keys[0] not in blocks:
            return 0
        return bisect_left(keys, True, 1, key=lambda key: key not in blocks)

    def add(self, keys: Sequence[int], first_block: int = 0) -> None:
        blocks, tokens = self.blocks, self.tokens
        sizes, added, evicted = block_sizes(first_block, len(keys)), [], []
        # Last block first, so that a sequence is evicted from its end.
        for key, size in zip(reversed(keys), reversed(sizes), strict=True):
            if key in blocks:
                blocks.move_to_end(key)
            else:
                blocks[key] = size
                tokens += size
                added.append(key)
        while tokens > self.capacity:
            key, size = blocks.popitem(False)
            tokens -= size
            evicted.append(key)
        self.tokens = tokens
        if self.index:
            self.index.add(self, added)
            self.index.remove(self, evicted)

    def adopt(self, older: Mapping[int, int]) -> None:
        """Puts another model's blocks behind its own."""
        if self.index:
            self.index.add(self, older.keys() - self.blocks.keys())
        own, self.blocks = self.blocks, OrderedDict(older)
        for key, size in own.items():
            self.blocks[key] = size
            self.blocks.move_to_end(key)
        self.tokens = sum(self.blocks.values())
        self.add(())  # Evicts what does not fit.

    def remove(self, keys: Iterable[int]) -> None:
        held = {key for key in keys if key in self.blocks}
        for key in held:
            self.tokens -= self.blocks.pop(key)
        if self.index:
            self.index.remove(self, held)

    def clear(self) -> None:
        if self.index:
            self.index.remove(self, self.blocks)
        self.blocks.clear()
        self.tokens = 0
        self.generation += 1
