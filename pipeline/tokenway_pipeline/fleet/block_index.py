"""Which of a pool's caches hold each block, so that a large pool need not ask them all."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenway_pipeline.fleet.cache import CacheModel

# A dict rebuilds itself now and then. One with millions of blocks would stall every stream.
_SHARDS = 251


class BlockIndex:
    """The caches keep it current, so it holds just the blocks that they do."""

    def __init__(self) -> None:
        self._shards: list[dict[int, tuple[CacheModel, ...]]] = [{} for _ in range(_SHARDS)]

    def holders(self, key: int) -> "tuple[CacheModel, ...]":
        return self._shards[key % _SHARDS].get(key, ())

    def add(self, cache: "CacheModel", keys: Iterable[int]) -> None:
        shards, alone = self._shards, (cache,)
        for key in keys:
            shard = shards[key % _SHARDS]
            if (others := shard.setdefault(key, alone)) is not alone:
                shard[key] = others + alone

    def remove(self, cache: "CacheModel", keys: Iterable[int]) -> None:
        shards = self._shards
        for key in keys:
            shard = shards[key % _SHARDS]
            if len(holders := shard.pop(key)) > 1:
                place = holders.index(cache)
                shard[key] = holders[:place] + holders[place + 1 :]
