"""The workers, as selection sees them. The router keeps them current."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from tokenway_pipeline.engine import Backend
from tokenway_pipeline.features import Feature
from tokenway_pipeline.model import Model


class Role(StrEnum):
    REGULAR = "regular"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True, slots=True)
class Profile:
    """What a worker said about itself when it was last asked."""

    features: frozenset[Feature] = frozenset()
    weight_version: str | None = None
    # The ids at which the engine stops by itself.
    eos_ids: frozenset[int] = frozenset()
    context_length: int | None = None
    max_prompt_length: int | None = None
    bootstrap_port: int | None = None


@dataclass(slots=True, eq=False)
class Worker:
    id: str
    url: str
    host: str
    role: Role
    backend: Backend
    profile: Profile = field(default_factory=Profile)
    healthy: bool = False
    load: int = 0  # engine requests in flight from this router
    last_picked: int = 0  # the number of the selection that last chose it


@dataclass(slots=True, eq=False)
class Pool:
    """The workers that serve one model."""

    model: Model
    workers: list[Worker] = field(default_factory=list)


class Fleet(Protocol):
    @property
    def pools(self) -> Mapping[str, Pool]:
        """By model name."""
