"""The simulator: what its requests share, and how each one is set up."""

import random
from itertools import cycle

from grpc import StatusCode

from tokenway.hub import locate
from tokenway.workers.errors import RequestError, StartupError
from tokenway.workers.generation import Generation
from tokenway.workers.model_card import DEFAULT_CONTEXT_LENGTH, ModelCard, read_model_card
from tokenway.workers.settings import Role, WorkerSettings
from tokenway.workers.simulator.controls import Controls, read_controls
from tokenway.workers.simulator.faults import Fault
from tokenway.workers.simulator.language import Language
from tokenway.workers.simulator.pacing import DecodeBatch, PrefillQueue
from tokenway.workers.simulator.prefix_cache import PrefixCache
from tokenway.workers.simulator.sequence import SimulatedSequence
from tokenway.workers.simulator.settings import SimulatorSettings


class Simulator:
    def __init__(self, worker: WorkerSettings, settings: SimulatorSettings) -> None:
        self.settings = settings
        self.card = _model_card(worker, settings.vocab_size)
        self.token_capacity = settings.max_total_tokens
        self.language = Language(self.card, settings.mean_reply_tokens)
        self.cache = PrefixCache(settings.page_size, settings.max_total_tokens)
        self.prefill_queue = PrefillQueue()
        self._batch = DecodeBatch(self._step_seconds)
        self._random = random.Random(worker.random_seed)

    def admit(self, generation: Generation) -> SimulatedSequence:
        controls = read_controls(generation.job, self.card.vocab_size)
        fault = self._draw_fault(controls, generation.role)
        if fault and fault.kind == "refuse":
            raise RequestError(StatusCode[fault.code], fault.message)
        if fault:
            generation.cutoff = fault.after_tokens
        if controls.chunk_sizes:
            generation.chunk_sizes = cycle(controls.chunk_sizes)
        script = [] if controls.script is None else [*controls.script, self.card.eos_ids[0]]

        stopping = generation.job.stopping
        ends_by_itself = self.settings.mean_reply_tokens and not stopping.ignore_eos
        if stopping.max_new_tokens is None and not ends_by_itself:
            length = max(self.settings.default_max_new_tokens, len(script), stopping.min_new_tokens)
            generation.budget = min(generation.budget, length)

        own_step = controls.step_seconds
        batch = self._batch if own_step is None else DecodeBatch(lambda _: own_step)
        return SimulatedSequence(self, generation, batch, script, fault)

    def flush_cache(self) -> None:
        self.cache.clear()

    def _step_seconds(self, running: int) -> float:
        settings = self.settings
        return settings.decode_step_seconds + running * settings.decode_seconds_per_request

    def _draw_fault(self, controls: Controls, role: Role) -> Fault | None:
        for fault in (controls.fault, *self.settings.faults):
            if fault and fault.role in (None, role) and self._random.random() < fault.rate:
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
