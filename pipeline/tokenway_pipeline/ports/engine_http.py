"""What goes to a worker that tokenizes and writes the reply itself, and what comes back."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.ports.engine import EngineCall


class RelayRequest(Record):
    path: str
    body: bytes
    headers: Mapping[str, str]
    abort_ids: Sequence[str]  # every id under which the engine may run it


class RelayListener(Protocol):
    """Receives a successful response. Any other arrives whole, as a `RelayedError`."""

    def on_head(self, status: int, headers: Mapping[str, str], is_stream: bool) -> None: ...

    def on_data(self, data: bytes) -> None: ...

    def on_end(self) -> None: ...

    def on_error(self, error: WorkerError) -> None: ...


@runtime_checkable
class RelayBackend(Protocol):
    def relay(self, request: RelayRequest, listener: RelayListener) -> EngineCall:
        """Start the request. The listener is never called before this returns."""

    def abort_one(self, engine_id: str) -> None:
        """Abort one prompt of a batch, and leave the others running."""
