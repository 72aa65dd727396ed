"""What a worker needs from an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from tokenway_worker.generation import Generation
from tokenway_worker.job import Ability
from tokenway_worker.kv_events import KvEvents
from tokenway_worker.model_card import ModelCard
from tokenway_worker.outputs import Extras, Prefilled


class Sequence(Protocol):
    """One request inside an engine."""

    def uncached_tokens(self) -> int:
        """How much of the prompt is still to be computed."""

    def extras(self) -> Extras:
        """Asked at most once, after the request has finished or was aborted."""

    def release(self) -> None:
        """Called once, however the request ended."""


class SteppedSequence(Sequence, Protocol):
    """The worker takes it through its steps. It starts with `prefill`, or with `import_state`."""

    async def prefill(self) -> Prefilled:
        """Reads the prompt and picks the first token."""

    async def decode(self) -> None:
        """Extends the generation, which holds the first token, until it takes no more."""

    def export_state(self) -> bytes:
        """The prompt's KV cache, for the decode worker."""

    def import_state(self, state: bytes) -> None:
        """Takes a prefill worker's `export_state`. Raises ValueError if it does not fit."""


class WholeSequence(Sequence, ABC):
    """The engine runs it from start to end: it finds the stop, and meets a pair's other leg."""

    @abstractmethod
    async def run(self, on_prefilled: Callable[[Prefilled], None]) -> None:
        """Fills the generation."""

    @abstractmethod
    def abort(self) -> None:
        """Makes `run` return soon, with the engine's last output."""


class Engine(Protocol):
    abilities: frozenset[Ability]
    dp_size: int
    token_capacity: int
    """Of each rank."""
    kv_events: KvEvents | None
    has_own_bootstrap: bool
    """Whether the engine itself listens on a prefill worker's bootstrap port."""

    @property
    def card(self) -> ModelCard: ...

    @property
    def server_args(self) -> dict[str, Any]:
        """The engine's own settings, under SGLang's names. They outrank the worker's."""

    def admit(self, generation: Generation) -> SteppedSequence | WholeSequence:
        """Takes a request on, or raises RequestError."""

    async def flush_cache(self) -> bool:
        """Forgets every cached prefix. False if the engine is too busy to."""
