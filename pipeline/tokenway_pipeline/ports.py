"""What the pipeline needs from the door that a request came in by."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # The stages import this module.
    from tokenway_pipeline.preparation.prepared import Prepared
    from tokenway_pipeline.processing.choice import Shape


class Client(Protocol):
    """The way back to whoever asked. Nothing is sent before the first `send` or `stream`."""

    def own_shape(self, prepared: "Prepared") -> "Shape[Any] | None":
        """How to write samples, for a door that speaks no JSON. An HTTP worker's reply still
        arrives as the worker wrote it, and the shape then has no choices."""

    def warn(self, warnings: Sequence[str]) -> None: ...

    def set_head(self, status: int, headers: Mapping[str, str]) -> None:
        """Pass on a worker's own status and headers."""

    def send(self, body: bytes | Iterator[bytes], length: int | None = None) -> None:
        """Answer with one whole body. A large one comes in pieces, which are read later."""

    def expect_stream(self) -> None:
        """Events will follow, so the connection may be kept alive while it waits for them."""

    def stream(self, events: bytes) -> bool:
        """Write server-sent events. False means that the client is not keeping up."""

    def end_stream(self, events: bytes) -> None:
        """Write the last events."""

    def when_drained(self, callback: Callable[[], None]) -> None:
        """Call back once the client has caught up."""
