"""The simulator: what its requests share, and how each one is set up."""

import random
from collections.abc import Iterable
from dataclasses import replace
from itertools import cycle
from typing import Any

from grpc import StatusCode

from tokenway.backends.sglang.settings import name_and_path
from tokenway.fleet.hub import locate
from tokenway_worker.errors import RequestError, StartupError
from tokenway_worker.generation import Generation
from tokenway_worker.job import ROW_KINDS, Ability
from tokenway_worker.kv_events import KvEvents
from tokenway_worker.model_card import DEFAULT_CONTEXT_LENGTH, ModelCard, read_model_card
from tokenway_worker.settings import WorkerSettings
from tokenway_worker.simulator.controls import read_controls
from tokenway_worker.simulator.faults import Fault
from tokenway_worker.simulator.language import Language
from tokenway_worker.simulator.output_store import OutputStore
from tokenway_worker.simulator.pacing import DecodeBatch
from tokenway_worker.simulator.ranks import Ranks
from tokenway_worker.simulator.sequence import SimulatedSequence
from tokenway_worker.simulator.settings import SimulatorSettings

_ABILITIES = frozenset[Ability]((*ROW_KINDS, "seed", "sampling_mask", "output_store"))


class Simulator:
    def __init__(self, worker: WorkerSettings, settings: SimulatorSettings) -> None:
        if settings.experts_per_token > settings.num_experts:
            raise StartupError("--experts-per-token is above --num-experts")
        self.settings = settings
        self.card = replace(
            _model_card(worker, settings.vocab_size),
            is_generation=not settings.is_embedding,
            loras=dict(map(name_and_path, settings.lora_paths)),
        )
        self.language = Language(self.card, settings.mean_reply_tokens)
        self.store = OutputStore(settings.output_store_dir) if settings.output_store_dir else None
        self.abilities = _ABILITIES if self.store else _ABILITIES - {"output_store"}
        self.dp_size = settings.dp_size
        self.token_capacity = settings.max_total_tokens
        self.kv_events = KvEvents(self._loses_kv_batch) if settings.kv_events else None
        self.has_own_bootstrap = False
        self.server_args: dict[str, Any] = {
            "page_size": settings.page_size,
            "max_total_tokens": settings.max_total_tokens,
            "load_balance_method": settings.load_balance_method,
            "enable_lora": bool(settings.lora_paths) or None,
            "lora_paths": settings.lora_paths or None,
        }
        self._ranks = Ranks(settings, self.kv_events)
        self._role = worker.disaggregation_mode
        self._random = random.Random(worker.random_seed)

    def admit(self, generation: Generation) -> SimulatedSequence:
        controls = read_controls(generation.job, self.card.vocab_size)
        faults = controls.fault, *self.settings.faults
        fault = self._draw(f for f in faults if f and f.kind != "drop_kv_batch")
        if fault and fault.kind == "refuse":
            raise RequestError(StatusCode[fault.code], fault.message)
        if fault and fault.interrupts:
            generation.cutoff = fault.after_tokens
        if controls.chunk_sizes:
            generation.chunk_sizes = cycle(controls.chunk_sizes)
        script = [] if controls.script is None else [*controls.script, self.card.eos_ids[0]]

        stopping = generation.job.stopping
        ends_by_itself = self.settings.mean_reply_tokens and not stopping.ignore_eos
        if stopping.max_new_tokens is None and not ends_by_itself:
            length = max(self.settings.default_max_new_tokens, len(script), stopping.min_new_tokens)
            generation.budget = min(generation.budget, length)

        rank = self._ranks.pick(generation.job)
        generation.rank = rank.number
        own_step = controls.step_seconds
        batch = rank.batch if own_step is None else DecodeBatch(lambda _: own_step)
        return SimulatedSequence(
            self.settings, self.language, self.store, generation, rank, batch, script, fault
        )

    async def flush_cache(self) -> bool:
        for rank in self._ranks.all:
            rank.cache.clear()
        return True

    def _loses_kv_batch(self) -> bool:
        return self._draw(f for f in self.settings.faults if f.kind == "drop_kv_batch") is not None

    def _draw(self, faults: Iterable[Fault]) -> Fault | None:
        for fault in faults:
            if fault.role in (None, self._role) and self._random.random() < fault.rate:
                return fault
        return None


def _model_card(worker: WorkerSettings, vocab_size: int | None) -> ModelCard:
    if vocab_size:
        if worker.tokenizer_path:
            raise StartupError(
                "--tokenizer-path does not go with --vocab-size, which reads no file"
            )
        context_length = worker.context_length or DEFAULT_CONTEXT_LENGTH
        return ModelCard(vocab_size, context_length, eos_ids=(vocab_size - 1,))
    card = read_model_card(locate(worker.model_path), worker)
    if not card.eos_ids:
        raise StartupError(f"{worker.model_path} names no EOS token")
    return card
