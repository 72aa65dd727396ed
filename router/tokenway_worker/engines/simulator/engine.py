"""The simulator: what its requests share, and how each one is set up."""

import random
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import cycle
from typing import Annotated, Any

import msgspec
from grpc import StatusCode
from msgspec import Meta, Struct

from tokenway.backends.sglang.settings import name_and_path
from tokenway.fleet.hub import locate
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.core.engine import KvEvents
from tokenway_worker.core.generation import Generation, StopStrings
from tokenway_worker.core.job import ROW_KINDS, Ability, Job
from tokenway_worker.core.model_card import DEFAULT_CONTEXT_LENGTH, ModelCard, read_model_card
from tokenway_worker.engines.simulator.extras import OutputStore
from tokenway_worker.engines.simulator.model import Language
from tokenway_worker.engines.simulator.ranks import DecodeBatch, Ranks
from tokenway_worker.engines.simulator.sequence import SimulatedSequence
from tokenway_worker.engines.simulator.settings import Fault, SimulatorSettings
from tokenway_worker.errors import RefusalError, RequestError, StartupError
from tokenway_worker.settings import WorkerSettings

_FIELD = "custom_params.simulator"
_Count = Annotated[int, Meta(ge=0)]


class Controls(Struct, frozen=True, forbid_unknown_fields=True):
    """What one request may tell the simulator, in `custom_params["simulator"]`."""

    script: list[_Count] | None = None
    """The ids to emit. EOS follows them."""
    continues: bool = False
    """Whether to leave out the script's beginning where the prompt ends with it."""
    chunk_sizes: list[_Count] | None = None
    """How many tokens each streamed chunk holds. The list repeats."""
    step_seconds: Annotated[float, Meta(ge=0)] | None = None
    fault: Fault | None = None
    sglang_stops: bool = False
    """Whether to look for stop strings as SGLang's scheduler does, which is not exact."""


class _SglangStopStrings(StopStrings):
    """It decodes one token more than the longest string has, and the first in the list wins."""

    def __init__(self, strings: list[str], tokenizer: Tokenizer) -> None:
        self._strings, self._tokenizer = strings, tokenizer
        longest = max(len(tokenizer.encode(s, add_special_tokens=False)) for s in strings)
        self._window: deque[int] = deque(maxlen=longest + 1)

    def feed(self, ids: list[int], is_over: bool) -> tuple[int, str] | None:
        for at, token in enumerate(ids):
            self._window.append(token)
            text = self._tokenizer.decode(self._window, skip_special_tokens=False)
            if found := [string for string in self._strings if string in text]:
                return at, found[0]
        return None


def read_controls(job: Job, vocab_size: int) -> Controls:
    try:
        # Not strict, because a protobuf Struct turns every number into a float.
        controls = msgspec.convert(job.custom_params.get("simulator", {}), Controls, strict=False)
    except msgspec.ValidationError as error:
        raise RefusalError(_FIELD, str(error)) from None
    if controls.script and max(controls.script) >= vocab_size:
        raise RefusalError(f"{_FIELD}.script", f"holds an id outside the {vocab_size} that exist")
    if controls.chunk_sizes is not None and not any(controls.chunk_sizes):
        raise RefusalError(f"{_FIELD}.chunk_sizes", "needs a size above 0")
    if controls.fault and controls.fault.kind in ("exit", "drop_kv_batch"):
        raise RefusalError(f"{_FIELD}.fault", "only the --fault flag may affect other requests")
    if controls.script is None:
        for field in (job.constraint and job.constraint.kind, *job.unmodelled_fields):
            if field:
                raise RefusalError(field, f"the simulator takes it only with {_FIELD}.script")
    return controls


_ABILITIES = frozenset[Ability]((*ROW_KINDS, "seed", "sampling_mask", "cache_keys"))
_TOKENS_PER_IMAGE = 16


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
        self._placeholder = self.card.config.get("image_token_id")
        has: dict[Ability, bool] = {
            "output_store": self.store is not None,
            "images": self._placeholder is not None,
            "priority": settings.enable_priority_scheduling,
        }
        self.abilities = _ABILITIES.union(filter(has.get, has))
        self.dp_size = settings.dp_size
        self.token_capacity = settings.max_total_tokens
        self.kv_events = KvEvents(self._loses_kv_batch) if settings.kv_events else None
        self.has_own_bootstrap = False
        self.server_args: dict[str, Any] = {
            "load_format": "dummy",  # SGLang's name for weights that come from no file
            "page_size": settings.page_size,
            "max_total_tokens": settings.max_total_tokens,
            "max_running_requests": settings.max_running_requests,
            "enable_priority_scheduling": settings.enable_priority_scheduling,
            "load_balance_method": settings.load_balance_method,
            "enable_lora": bool(settings.lora_paths) or None,
            "lora_paths": settings.lora_paths or None,
        }
        self._ranks = Ranks(settings, self.kv_events)
        self._role = worker.disaggregation_mode
        self._random = random.Random(worker.random_seed)

    def admit(self, generation: Generation) -> SimulatedSequence:
        if generation.job.images:
            self._expand_images(generation)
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
        if controls.continues:
            script = _rest_of(script, generation.job.prompt)

        stopping = generation.job.stopping
        if controls.sglang_stops and stopping.stop_strings and self.card.tokenizer:
            generation.stop_strings = _SglangStopStrings(stopping.stop_strings, self.card.tokenizer)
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

    def _expand_images(self, generation: Generation) -> None:
        """An image becomes ids that follow from its URL, so the output and the cache do too."""
        job, card = generation.job, self.card
        if (count := job.prompt.count(self._placeholder or 0)) != len(job.images):
            raise RefusalError("images", f"there are {len(job.images)} for {count} placeholders")
        urls, prompt = iter(job.images), []
        for token in job.prompt:
            if token == self._placeholder:
                draws = random.Random(next(urls))
                prompt += draws.choices(range(card.vocab_size), k=_TOKENS_PER_IMAGE)
            else:
                prompt.append(token)
        if len(prompt) > card.max_prompt_length:
            raise RefusalError("images", f"they make the prompt {len(prompt)} tokens long")
        generation.job, generation.prompt_tokens = replace(job, prompt=prompt), len(prompt)
        generation.budget = min(generation.budget, card.context_length - len(prompt))

    def _loses_kv_batch(self) -> bool:
        return self._draw(f for f in self.settings.faults if f.kind == "drop_kv_batch") is not None

    def _draw(self, faults: Iterable[Fault]) -> Fault | None:
        for fault in faults:
            if fault.role in (None, self._role) and self._random.random() < fault.rate:
                return fault
        return None


def _rest_of(script: list[int], prompt: list[int]) -> list[int]:
    said = (count for count in range(len(script) - 1, 0, -1) if prompt[-count:] == script[:count])
    return script[next(said, 0) :]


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
