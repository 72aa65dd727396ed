"""What the pipeline needs from the door that a request came in by."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:  # The stages import this module.
    from tokenway_pipeline.preparation.prepared import Prepared
    from tokenway_pipeline.processing.choice import Shape
    from tokenway_pipeline.stopwatch import Stopwatch

Stage = Literal["preparation", "selection", "building", "dispatch", "processing"]
Wait = Literal["queued", "held"]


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


class Generating(Protocol):
    def take_new_tokens(self) -> int:
        """Those generated since the last call. `Observer.tokens` will then leave them out."""


class Observer(Protocol):
    """Told a few times for each request, and never for each token."""

    generating: set[Generating]  # the attempts under way, for whoever wants a count meanwhile

    def begin_attempt(self) -> "Stopwatch": ...

    def waited(self, reason: Wait, seconds: float) -> None: ...

    def stage(self, stage: Stage, seconds: float) -> None: ...

    def first_token(self, seconds: float) -> None: ...

    def between_tokens(self, seconds: float) -> None:
        """The mean of one attempt."""

    def tokens(self, prompt: int, cached: int, completion: int) -> None: ...

    def retried(self, *, resumed: bool) -> None: ...

    def mismatch(self, output: str) -> None:
        """A worker's output disagreed with itself, or with what was asked."""
