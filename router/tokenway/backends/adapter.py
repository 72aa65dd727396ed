"""What the fleet needs from an engine protocol, beside the pipeline's `Backend`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from tokenway_pipeline.engine import Backend
from tokenway_pipeline.fleet import Profile, Role


@dataclass(frozen=True, slots=True)
class Description:
    """A worker's account of itself. It holds nothing that must stay secret."""

    model_name: str
    model_path: str
    tokenizer_path: str
    is_generation: bool
    vocab_size: int | None
    sampling_defaults: Mapping[str, float]
    role: Role
    profile: Profile


class Adapter(Backend, Protocol):
    """Each call raises `WorkerError` when it fails."""

    async def describe(self) -> Description: ...

    async def check_health(self, timeout: float) -> None: ...

    async def close(self) -> None: ...
