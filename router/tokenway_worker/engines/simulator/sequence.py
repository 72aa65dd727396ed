"""One request inside the simulator."""

import asyncio
import math

import numpy as np
from grpc import StatusCode

from tokenway_worker.core.generation import Generation
from tokenway_worker.core.outputs import Extras, Prefilled, Tokens
from tokenway_worker.engines.simulator.extras import OutputStore, collect_extras
from tokenway_worker.engines.simulator.model import (
    Hashes,
    Language,
    Scorer,
    fingerprint,
    prefix_hashes,
    roll,
)
from tokenway_worker.engines.simulator.ranks import BatchPlace, DecodeBatch, Rank
from tokenway_worker.engines.simulator.settings import Fault, SimulatorSettings
from tokenway_worker.errors import RequestError, SimulatedCrash, SimulatedTruncation


class SimulatedSequence:
    def __init__(
        self,
        settings: SimulatorSettings,
        language: Language,
        store: OutputStore | None,
        generation: Generation,
        rank: Rank,
        batch: DecodeBatch,
        script: list[int],
        fault: Fault | None,
    ) -> None:
        self._settings = settings
        self._language = language
        self._store = store
        self._generation = generation
        self._job = generation.job
        self._rank = rank
        self._batch = batch
        self._place = BatchPlace(rank.batch_places)
        self._script = script
        self._fault = fault
        self._lora = lora = self._job.namespace.lora_path
        self._prompt_hashes = prefix_hashes(self._job.prompt, fingerprint(lora) if lora else 0)
        self._prompt_state = self._state = int(self._prompt_hashes[-1])
        self._score_from = self._job.logprobs.prompt_start if self._job.logprobs else None
        self._cached_tokens = 0
        self._cache_salt = fingerprint(self._job.namespace)
        seed = self._job.sampling.seed
        self._seed_bits = 0 if seed is None else fingerprint(seed)
        self._scorer = Scorer(language, generation.weight_version)
        drops_masks = fault and fault.drops("sampling_mask")
        self._mask_mode = None if drops_masks else self._job.extras.sampling_mask
        if fault and fault.kind == "short_logprobs":
            generation.on_halt = self._lose_last_logprob

    async def prefill(self) -> Prefilled:
        given = self._job.priority if self._settings.enable_priority_scheduling else None
        priority = -math.inf if given is None else given
        await self._rank.prefill_queue.run(self._start_prefill, priority, self._place)
        self._rank.cache.add(self._job.prompt, self._prompt_hashes, self._cache_salt, self._lora)
        prefilled = Prefilled(self._next_tokens(1), self._cached_tokens)
        if self._job.logprobs and (start := self._score_from) is not None:
            prefilled.scored_prompt = self._scorer.score_prompt(
                self._prompt_hashes[start:-1].tolist(),
                self._job.prompt[start + 1 :],
                self._job.logprobs,
            )
        return prefilled

    async def decode(self) -> None:
        generation = self._generation
        if not generation.halted:
            # The first token may be a prefill worker's.
            self._state = roll(self._prompt_state, generation.output.ids[0])
            await self._place.take()
            await self._batch.run(self._advance)
        if self._fault and len(generation.output.ids) == generation.cutoff:
            await _strike(self._fault)

    def export_state(self) -> bytes:
        return self._prompt_hashes[-1:].tobytes()

    def import_state(self, state: bytes) -> None:
        if state != self.export_state():
            raise ValueError("not a simulator's state")

    def uncached_tokens(self) -> int:
        # The last token is always computed, and so is every position that is to be scored.
        end = -1 if self._score_from is None else self._score_from
        cached = self._rank.cache.cached_tokens(self._prompt_hashes[:end], self._cache_salt)
        return len(self._job.prompt) - cached

    def extras(self) -> Extras:
        if not self._job.extras.row_starts:
            return Extras()
        settings, store = self._settings, self._store
        return collect_extras(self._generation, self._hashes_read(), settings, store, self._fault)

    def release(self) -> None:
        self._place.free()
        if fed_back := self._generation.output.ids[:-1]:
            tokens = self._job.prompt + fed_back
            self._rank.cache.add(tokens, self._hashes_read(), self._cache_salt, self._lora)

    def _hashes_read(self) -> Hashes:
        """The last output token was never fed back in, so it has no KV entry and no row."""
        if self._generation.prefilled is None:
            return self._prompt_hashes[:0]
        output_hashes = prefix_hashes(self._generation.output.ids[:-1], self._prompt_state)
        return np.concatenate([self._prompt_hashes, output_hashes])

    def _lose_last_logprob(self) -> None:
        del self._generation.output.logprobs[-1:]

    def _start_prefill(self) -> float:
        uncached = self.uncached_tokens()
        self._cached_tokens = len(self._job.prompt) - uncached
        speed = self._settings.prefill_tokens_per_second
        return uncached / speed if speed else 0.0

    def _advance(self, count: int) -> bool:
        self._generation.extend(self._next_tokens(min(count, self._generation.room_left)))
        return self._generation.halted

    def _next_tokens(self, count: int) -> Tokens:
        language, script, state = self._language, self._script, self._state
        stop_ids, min_tokens = self._generation.stop_ids, self._job.stopping.min_new_tokens
        start = len(self._generation.output.ids)
        states, ids = [], []
        for at in range(start, start + count):
            token = script[at] if at < len(script) else language.next_token(state ^ self._seed_bits)
            if at < min_tokens and token in stop_ids:
                token = language.best_token_outside(state, stop_ids)
            states.append(state)
            ids.append(token)
            state = roll(state, token)
        self._state = state
        wanted = self._job.logprobs
        tokens = self._scorer.score_output(states, ids, wanted) if wanted else Tokens(ids)
        if mode := self._mask_mode:
            tokens.masks = [
                self._scorer.mask(before, token, self._job.sampling, mode)
                for before, token in zip(states, ids, strict=True)
            ]
        return tokens


async def _strike(fault: Fault) -> None:
    if fault.kind == "hang":
        await asyncio.Event().wait()
    if fault.kind == "truncate":
        raise SimulatedTruncation
    if fault.kind == "exit":
        raise SimulatedCrash
    raise RequestError(StatusCode[fault.code], fault.message)
