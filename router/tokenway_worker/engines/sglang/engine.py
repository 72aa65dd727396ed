"""Hands each request to SGLang's tokenizer manager, the part of its `Engine` that runs them."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from grpc import StatusCode

from tokenway_worker.core.engine import KvEvents, WholeSequence
from tokenway_worker.core.generation import Generation
from tokenway_worker.core.job import Ability, RowKind
from tokenway_worker.core.model_card import ModelCard
from tokenway_worker.core.outputs import Extras, Prefilled, VersionSpan
from tokenway_worker.engines.sglang.messages import (
    Meta,
    read_extras,
    read_finish,
    read_scored_prompt,
    read_tokens,
    request_fields,
)
from tokenway_worker.errors import RequestError

# All that routers read. The engine's other settings can hold secrets.
_PUBLIC_SETTINGS = (
    "sampling_defaults",
    "chunked_prefill_size",
    "constrained_decoding_start",
    "enable_lora",
    "grammar_backend",
    "load_balance_method",
    "max_running_requests",
    "page_size",
    "schedule_low_priority_values_first",
    "tp_size",
    "weight_version",
)


def setting(manager: Any, name: str) -> Any:
    """The value in effect, or None for a setting that this version of SGLang lacks."""
    try:
        return manager.config_value(name)
    except ValueError:
        return None


class SglangEngine:
    kv_events: KvEvents | None = None
    has_own_bootstrap = True

    def __init__(
        self,
        manager: Any,
        new_request: Callable[..., Any],
        card: ModelCard,
        token_capacity: int,
        row_shapes: dict[RowKind, tuple[int, ...]],
        has_sampling_masks: bool,
    ) -> None:
        """`row_shapes` has an entry for each kind of row that the engine captures."""
        self.manager = manager
        self.new_request = new_request
        self._card = card
        self.token_capacity = token_capacity
        self.row_shapes = row_shapes
        self._has_loras = bool(setting(manager, "enable_lora"))
        # Under DP attention, the engine's `dp_size` is 1. Routers are told only the product.
        self.dp_size: int = setting(manager, "dp_size") * (setting(manager, "attn_dp_size") or 1)
        has: dict[Ability, bool] = {
            # Without this setting, the engine takes a seed and ignores it.
            "seed": setting(manager, "enable_deterministic_inference"),
            "sampling_mask": has_sampling_masks,
            # Without a processor, the engine takes an image and ignores it.
            "images": manager.mm_processor is not None,
            "cache_keys": True,
            "priority": setting(manager, "enable_priority_scheduling"),
        }
        self.abilities: frozenset[Ability] = frozenset([*row_shapes, *filter(has.get, has)])

    @property
    def card(self) -> ModelCard:
        """Adapters come and go through the engine's HTTP API."""
        if not self._has_loras:
            return self._card
        adapters = self.manager.lora_registry.get_all_adapters()
        return replace(self._card, loras={name: ref.lora_path for name, ref in adapters.items()})

    @property
    def server_args(self) -> dict[str, Any]:
        """Read anew each time, since a trainer changes the weight version."""
        return {name: setting(self.manager, name) for name in _PUBLIC_SETTINGS}

    def admit(self, generation: Generation) -> "_Sequence":
        generation.rank = generation.job.dp_rank or 0
        generation.weight_version = setting(self.manager, "weight_version")
        return _Sequence(self, generation)

    async def flush_cache(self) -> bool:
        return bool((await self.manager.flush_cache()).success)


class _Sequence(WholeSequence):
    def __init__(self, engine: SglangEngine, generation: Generation) -> None:
        self._engine = engine
        self._generation = generation
        self._meta: Meta = {}

    async def run(self, on_prefilled: Callable[[Prefilled], None]) -> None:
        engine = self._engine
        try:
            request = engine.new_request(**request_fields(self._generation.job))
            # Closing the stream early is what stops the request in the scheduler.
            async with aclosing(engine.manager.generate_request(request)) as stream:
                async for output in stream:
                    self._take(output["output_ids"], output["meta_info"], on_prefilled)
        except ValueError as error:
            raise RequestError(StatusCode.INVALID_ARGUMENT, str(error)) from None

    def abort(self) -> None:
        self._engine.manager.abort_request(self._generation.job.id)

    def uncached_tokens(self) -> int:
        """The engine tells what it had cached only with the first token."""
        return len(self._generation.job.prompt)

    def extras(self) -> Extras:
        return read_extras(self._meta, self._generation.job, self._engine.row_shapes)

    def release(self) -> None:
        """The engine frees its own memory."""

    def _take(self, ids: list[int], meta: Meta, on_prefilled: Callable[[Prefilled], None]) -> None:
        generation, self._meta = self._generation, meta
        finish = read_finish(meta)
        tokens = read_tokens(ids, meta, len(generation.output.ids))
        if generation.prefilled is None:
            wanted = generation.job.logprobs
            is_scored = wanted is not None and wanted.prompt_start is not None
            scored = read_scored_prompt(meta) if is_scored else None
            generation.prefilled = Prefilled(tokens, meta.get("cached_tokens", 0), scored)
            generation.prompt_tokens = meta.get("prompt_tokens", generation.prompt_tokens)
            generation.rank = meta.get("dp_rank") or generation.rank
            on_prefilled(generation.prefilled)
        if spans := meta.get("weight_versions"):  # The scheduler's own, with the last output.
            generation.earlier_versions = [VersionSpan(**span) for span in spans[:-1]]
            generation.weight_version = spans[-1]["version"]
        elif tokens.ids:
            generation.switch_weights(meta["weight_version"])
        generation.append(tokens, finish)
