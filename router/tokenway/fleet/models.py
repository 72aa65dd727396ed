"""What a model's name stands for: the figures that its workers and files give, and its past."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec

from tokenway.backends.adapter import Description, sampling_values
from tokenway.backends.address import Address
from tokenway.fleet.model_files import ModelFiles
from tokenway_pipeline.base.limits import MAX_INT32
from tokenway_pipeline.fleet import PLACEHOLDER_MODEL, Pool
from tokenway_pipeline.model import Model
from tokenway_pipeline.ports.engine import RequestKind, SamplingDefaults

# What SGLang's servicer reports when the scheduler did not tell it.
_PLACEHOLDER_VOCAB_SIZE = 128_256

T = TypeVar("T")

# A trainer can name a new adapter at each step, and each pod has a new address.
_MOST_ENTRIES = 10_000


def settle_model(name: str, workers: Sequence[tuple[Description, ModelFiles]]) -> Model:
    """The limits are those of the roomiest worker. Selection passes over the others."""
    first, files = workers[0]
    profiles = [description.profile for description, _ in workers]
    fallback = files.config.get("max_position_embeddings") or MAX_INT32
    context = max(profile.context_length or fallback for profile in profiles)
    longest = max(profile.max_prompt_length or context for profile in profiles)
    return Model(
        name=name,
        tokenizer=files.tokenizer,
        chat_template=files.chat_template,
        formats=files.formats,
        vocab_size=_vocab_size(first.vocab_size, files),
        eos_ids=files.tokenizer.eos_ids | first.profile.eos_ids,
        context_length=context,
        max_prompt_length=min(longest, context - 1 if first.is_generation else context),
        sampling_defaults=settle_sampling_defaults(first, files)[RequestKind.CHAT],
        layer_count=files.config.get("num_hidden_layers"),
    )


def settle_sampling_defaults(worker: Description, files: ModelFiles) -> SamplingDefaults:
    in_files = sampling_values(files.generation_config)
    chat = {name: in_files[name] for name in worker.chat_defaults_in_files if name in in_files}
    chat.update(worker.sampling_defaults.get(RequestKind.CHAT, {}))
    return {**worker.sampling_defaults, RequestKind.CHAT: chat}


def _vocab_size(reported: int | None, files: ModelFiles) -> int:
    if reported is not None and reported != _PLACEHOLDER_VOCAB_SIZE:
        return reported
    text = files.config.get("text_config")  # where a multimodal model has it
    configured = files.config.get("vocab_size") or (
        text.get("vocab_size") if isinstance(text, dict) else None
    )
    return configured if isinstance(configured, int) else files.tokenizer.size


class NameHistory(msgspec.Struct):
    """A process that starts gets it from its peers, so fields may only be added."""

    version: int = 1
    models: dict[str, str] = {}  # as in `Catalog`
    variants: dict[str, str] = {}
    # By address, the pool and the tokenizer's path of the worker that was last seen there.
    last_seen: dict[str, tuple[str, str]] = {}
    # By address, the path of the weights with which that worker joined its pool.
    first_paths: dict[str, str] = {}

    def note_pool(self, pool: Pool) -> None:
        if pool.name != PLACEHOLDER_MODEL:
            self.variants.pop(pool.name, None)
            _put(self.models, pool.name, pool.name)
        listed = {name for worker in pool.workers for name in worker.profile.model_names}
        for name in [*pool.lora_names(), *listed - {pool.name}]:
            _put(self.variants, name, pool.name)

    def note_worker(self, address: Address, description: Description, pool_name: str) -> None:
        if not self.pool_kept_by(address, description):
            _put(self.first_paths, str(address), description.model_path)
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
        path = description.model_path
        # The tokenizer's own folder holds another model, unless the worker began with that one.
        is_other_model = path == tokenizer_path != self.first_paths.get(str(address))
        has_new_weights = (
            description.model_name == path
            and description.tokenizer_path == tokenizer_path
            and not is_other_model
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
            self.first_paths |= theirs.first_paths


def _put(table: dict[str, T], key: str, value: T) -> None:
    table[key] = value
    while len(table) > _MOST_ENTRIES:
        del table[next(iter(table))]
