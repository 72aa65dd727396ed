"""What the fleet needs from an engine protocol, and how adapters read a worker's figures."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from tokenway_pipeline.fleet import Profile, Role
from tokenway_pipeline.fleet.kv_events import KvBatch
from tokenway_pipeline.ports.engine import SamplingDefaults

_SAMPLING_NAMES = (
    *("min_p", "repetition_penalty", "temperature", "top_k", "top_p"),
    *("frequency_penalty", "presence_penalty"),
)


@dataclass(frozen=True, slots=True)
class Description:
    """A worker's account of itself. It holds nothing that must stay secret."""

    model_name: str
    model_path: str
    tokenizer_path: str
    is_generation: bool
    vocab_size: int | None
    sampling_defaults: SamplingDefaults
    role: Role
    profile: Profile
    # The defaults of a chat that it does not report, and takes from generation_config.json.
    chat_defaults_in_files: Collection[str] = ()
    http_port: int | None = None  # of a gRPC worker whose engine serves SGLang's HTTP API too


@runtime_checkable
class TokenizerSource(Protocol):
    """An adapter whose worker can send its tokenizer."""

    async def tokenizer_archive(self) -> bytes:
        """A zip archive of the files. Raises `ModelFileError`."""


class Adapter(Protocol):
    """Each call raises `WorkerError` when it fails."""

    async def is_spoken(self) -> bool:
        """Whether the worker speaks this protocol. It is asked before each health check."""

    async def describe(self, known: Description | None) -> Description:
        """`known` is what the same process said before, so what cannot change need not be asked."""

    async def check_health(self, timeout: float) -> None: ...

    async def flush_cache(self) -> None: ...

    async def loads(self) -> list[dict[str, Any]]:
        """For each data-parallel rank, under the engine's own names."""

    async def metrics(self) -> str:
        """In Prometheus's text format."""

    async def abort_all(self) -> None: ...


@runtime_checkable
class KvEventSource(Protocol):
    """An adapter whose protocol can tell what enters and leaves the engine's cache."""

    async def follow_kv_events(self, on_batch: Callable[[KvBatch], None]) -> bool:
        """Returns when the stream ends: False if the worker has no such events."""


def positive(value: object) -> int | None:
    """Numbers arrive as floats, and an unset one as null or zero."""
    return int(value) if isinstance(value, int | float) and 0 < value < 2**63 else None


def sampling_values(given: Mapping[str, Any]) -> dict[str, float]:
    values = {n: given[n] for n in _SAMPLING_NAMES if isinstance(given.get(n), int | float)}
    if "top_k" in values:  # In a model's files, 0 is no limit.
        values["top_k"] = positive(values["top_k"]) or -1
    return values


def sampling_defaults(text: str) -> dict[str, float]:
    try:
        return sampling_values(json.loads(text))
    except (ValueError, AttributeError):  # It is empty where the model has none.
        return {}
