"""Remembers what each model name has meant, so that it is never given to another model."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec

from tokenway.backends.adapter import Description
from tokenway.backends.address import Address
from tokenway_pipeline.fleet import PLACEHOLDER_MODEL, Pool

T = TypeVar("T")

# A trainer can name a new adapter at each step, and each pod has a new address.
_MOST_ENTRIES = 10_000


class NameHistory(msgspec.Struct):
    """A process that starts gets it from its peers, so fields may only be added."""

    version: int = 1
    models: dict[str, str] = {}  # as in `Catalog`
    variants: dict[str, str] = {}
    # By address, the pool and the tokenizer's path of the worker that was last seen there.
    last_seen: dict[str, tuple[str, str]] = {}

    def note_pool(self, pool: Pool) -> None:
        if pool.name != PLACEHOLDER_MODEL:
            self.variants.pop(pool.name, None)
            _put(self.models, pool.name, pool.name)
        listed = {name for worker in pool.workers for name in worker.profile.model_names}
        for name in [*pool.lora_names(), *listed - {pool.name}]:
            _put(self.variants, name, pool.name)

    def note_worker(self, address: Address, description: Description, pool_name: str) -> None:
        _put(self.last_seen, str(address), (pool_name, description.tokenizer_path))
        name = description.model_name
        if name not in ("", PLACEHOLDER_MODEL, *description.profile.model_names):
            _put(self.models, name, pool_name)

    def pool_kept_by(self, address: Address, description: Description) -> str | None:
        """The pool of a worker that has a new name, and yet is no other model.

        SGLang takes the path for its name when it loads weights from disk, and keeps its
        tokenizer. A server of several models can list them in a new order.
        """
        pool_name, tokenizer_path = self.last_seen.get(str(address), (None, ""))
        has_new_weights = (
            description.model_name == description.model_path != tokenizer_path
            and description.tokenizer_path == tokenizer_path
        )
        return (
            pool_name if has_new_weights or pool_name in description.profile.model_names else None
        )

    async def tell(self) -> object:
        return msgspec.to_builtins(self)

    def learn(self, told: Iterable[object]) -> None:
        for theirs in (msgspec.convert(one, NameHistory) for one in told):
            self.models |= theirs.models
            self.variants |= theirs.variants
            self.last_seen |= theirs.last_seen


def _put(table: dict[str, T], key: str, value: T) -> None:
    table[key] = value
    while len(table) > _MOST_ENTRIES:
        del table[next(iter(table))]
