"""Runs the model for each request, in short turns on one thread beside the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from tokenway.fleet.hub import locate
from tokenway_worker.core.engine import KvEvents
from tokenway_worker.core.generation import Generation
from tokenway_worker.core.job import Ability
from tokenway_worker.core.model_card import read_model_card
from tokenway_worker.core.outputs import Extras, Prefilled, Tokens
from tokenway_worker.engines.embedded.checkpoint import Floats, read_architecture, read_weights
from tokenway_worker.engines.embedded.llama import KvCache, Llama
from tokenway_worker.engines.embedded.sampling import Grammar, Grammars, sample, score
from tokenway_worker.errors import RefusalError, StartupError
from tokenway_worker.settings import WorkerSettings

# Bounds the attention scores and logits in memory, and how long other requests wait for a turn.
_PROMPT_TOKENS_PER_TURN = 128


class EmbeddedModel:
    abilities = frozenset[Ability](["seed", "cache_keys"])  # It has no prefix cache to share.
    dp_size = 1
    kv_events: KvEvents | None = None

    def __init__(self, settings: WorkerSettings) -> None:
        folder = locate(settings.model_path, weights=True)
        self.card = read_model_card(folder, settings)
        self.token_capacity = self.card.context_length
        self.has_own_bootstrap = False
        self.server_args: dict[str, Any] = {"grammar_backend": "llguidance"}
        self._grammars = Grammars(self.card)
        limit = self.card.config.get("max_position_embeddings", self.card.context_length)
        if self.card.context_length > limit:
            raise StartupError(f"--context-length is above the model's {limit} positions")
        self.model = Llama(read_architecture(self.card.config), read_weights(folder))
        self.random = np.random.default_rng(settings.random_seed)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._try_one_token()

    def admit(self, generation: Generation) -> "ModelSequence":
        job = generation.job
        given = {"custom_params": job.custom_params}
        if refused := [*job.unmodelled_fields, *filter(given.get, given)]:
            raise RefusalError(refused[0], "the embedded model does not take it")
        grammar = self._grammars.compile(job.constraint) if job.constraint else None
        return ModelSequence(self, generation, grammar)

    async def flush_cache(self) -> bool:
        """A KV cache ends with its request, so there is never anything to forget."""
        return True

    async def take_turn(self, work: Callable[[], Tokens]) -> Tokens:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _try_one_token(self) -> None:
        last_id = self.card.vocab_size - 1
        try:
            self.model.logits(self.model.forward([last_id], KvCache(self.model.architecture)))
        except KeyError as error:
            raise StartupError(f"the checkpoint lacks the tensor {error}") from None
        except (IndexError, ValueError) as error:
            raise StartupError(f"the weights do not fit config.json: {error}") from None


class ModelSequence:
    def __init__(
        self, engine: EmbeddedModel, generation: Generation, grammar: Grammar | None
    ) -> None:
        self._grammar = grammar
        self._engine = engine
        self._generation = generation
        self._job = generation.job
        self._cache = KvCache(engine.model.architecture)
        self._score_from = self._job.logprobs.prompt_start if self._job.logprobs else None
        self._last_hidden: Floats = np.empty(0, np.float32)

    async def prefill(self) -> Prefilled:
        scored = Tokens()
        for start in range(0, len(self._job.prompt), _PROMPT_TOKENS_PER_TURN):
            scored.extend(await self._engine.take_turn(partial(self._read_prompt, start)))
        first_token = await self._engine.take_turn(self._sample)
        return Prefilled(first_token, scored_prompt=None if self._score_from is None else scored)

    async def decode(self) -> None:
        while not self._generation.halted:
            self._generation.extend(await self._engine.take_turn(self._step))

    def export_state(self) -> bytes:
        return self._cache.to_bytes()

    def import_state(self, state: bytes) -> None:
        self._cache.fill_from_bytes(state, len(self._job.prompt))

    def uncached_tokens(self) -> int:
        return len(self._job.prompt) - self._cache.length

    def extras(self) -> Extras:
        return Extras()

    def release(self) -> None:
        """The cache goes with this object, once a turn that is under way has ended."""

    def _read_prompt(self, start: int) -> Tokens:
        model, prompt = self._engine.model, self._job.prompt
        end = start + _PROMPT_TOKENS_PER_TURN
        hidden = model.forward(prompt[start:end], self._cache)
        self._last_hidden = hidden[-1]
        if self._job.logprobs is None or self._score_from is None:
            return Tokens()
        # The hidden state at one position predicts the token at the next.
        first = max(start, self._score_from)
        predicted = prompt[first + 1 : end + 1]
        logits = model.logits(hidden[first - start :][: len(predicted)])
        return score(logits, predicted, self._job.logprobs)

    def _step(self) -> Tokens:
        last_token = self._generation.output.ids[-1:]
        self._last_hidden = self._engine.model.forward(last_token, self._cache)[-1]
        return self._sample()

    def _sample(self) -> Tokens:
        logits = self._engine.model.logits(self._last_hidden)
        return sample(logits, self._generation, self._grammar, self._random())

    def _random(self) -> np.random.Generator:
        if (seed := self._job.sampling.seed) is None:
            return self._engine.random
        # A draw depends on its position alone, so a pair and a resumed reply draw the same.
        position = len(self._job.prompt) + len(self._generation.output.ids)
        return np.random.default_rng([seed % 2**64, position])
