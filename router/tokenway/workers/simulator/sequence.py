"""One request inside the simulator."""

import asyncio
from typing import TYPE_CHECKING

import numpy as np
from grpc import StatusCode

from tokenway.workers.errors import RequestError, SimulatedCrash, SimulatedTruncation
from tokenway.workers.generation import Generation
from tokenway.workers.outputs import Prefilled, Tokens
from tokenway.workers.simulator.faults import Fault
from tokenway.workers.simulator.hashing import prefix_hashes, roll
from tokenway.workers.simulator.pacing import DecodeBatch

if TYPE_CHECKING:
    from tokenway.workers.simulator.engine import Simulator


class SimulatedSequence:
    def __init__(
        self,
        simulator: "Simulator",
        generation: Generation,
        batch: DecodeBatch,
        script: list[int],
        fault: Fault | None,
    ) -> None:
        self._simulator = simulator
        self._generation = generation
        self._job = generation.job
        self._batch = batch
        self._script = script
        self._fault = fault
        self._prompt_hashes = prefix_hashes(self._job.prompt)
        self._prompt_state = self._state = int(self._prompt_hashes[-1])
        self._score_from = self._job.logprobs.prompt_start if self._job.logprobs else None
        self._cached_tokens = 0

    async def prefill(self) -> Prefilled:
        await self._simulator.prefill_queue.run(self._start_prefill)
        self._simulator.cache.add(self._prompt_hashes)
        prefilled = Prefilled(self._next_tokens(1), self._cached_tokens)
        if self._job.logprobs and (start := self._score_from) is not None:
            prefilled.scored_prompt = self._simulator.language.score_prompt(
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
            await self._batch.run(self._advance)
        if self._fault and len(generation.output.ids) == self._fault.after_tokens:
            await _strike(self._fault)

    def export_state(self) -> bytes:
        return self._prompt_hashes[-1:].tobytes()

    def import_state(self, state: bytes) -> None:
        if state != self.export_state():
            raise ValueError("not a simulator's state")

    def uncached_tokens(self) -> int:
        # The last token is always computed, and so is every position that is to be scored.
        end = -1 if self._score_from is None else self._score_from
        cached = self._simulator.cache.cached_tokens(self._prompt_hashes[:end])
        return len(self._job.prompt) - cached

    def release(self) -> None:
        # The last output token was never fed back in, so an engine has no KV entry for it.
        if fed_back := self._generation.output.ids[:-1]:
            output_hashes = prefix_hashes(fed_back, self._prompt_state)
            self._simulator.cache.add(np.concatenate([self._prompt_hashes, output_hashes]))

    def _start_prefill(self) -> float:
        uncached = self.uncached_tokens()
        self._cached_tokens = len(self._job.prompt) - uncached
        speed = self._simulator.settings.prefill_tokens_per_second
        return uncached / speed if speed else 0.0

    def _advance(self, count: int) -> bool:
        self._generation.extend(self._next_tokens(min(count, self._generation.room_left)))
        return self._generation.halted

    def _next_tokens(self, count: int) -> Tokens:
        language, script, state = self._simulator.language, self._script, self._state
        stop_ids, min_tokens = self._generation.stop_ids, self._job.stopping.min_new_tokens
        start = len(self._generation.output.ids)
        states, ids = [], []
        for at in range(start, start + count):
            token = script[at] if at < len(script) else language.next_token(state)
            if at < min_tokens and token in stop_ids:
                token = language.best_token_outside(state, stop_ids)
            states.append(state)
            ids.append(token)
            state = roll(state, token)
        self._state = state
        wanted = self._job.logprobs
        return language.score_output(states, ids, wanted) if wanted else Tokens(ids)


async def _strike(fault: Fault) -> None:
    if fault.kind == "hang":
        await asyncio.Event().wait()
    if fault.kind == "truncate":
        raise SimulatedTruncation
    if fault.kind == "exit":
        raise SimulatedCrash
    raise RequestError(StatusCode[fault.code], fault.message)
