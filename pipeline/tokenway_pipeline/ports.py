"""What the pipeline needs from the door that a request came in by."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

Stage = Literal["preparation", "selection", "building", "dispatch", "processing"]


class Client(Protocol):
    """The way back to whoever asked. Nothing is sent before the first `send` or `stream`."""

    def warn(self, warnings: Sequence[str]) -> None: ...

    def send(self, body: bytes) -> None:
        """Answer with one whole JSON body."""

    def stream(self, events: bytes) -> bool:
        """Write server-sent events. False means that the client is not keeping up."""

    def when_drained(self, callback: Callable[[], None]) -> None:
        """Call back once the client has caught up."""


class Observer(Protocol):
    """Told a few times for each request, and never for each token."""

    def stage(self, stage: Stage, seconds: float) -> None: ...

    def first_token(self, seconds: float) -> None: ...

    def tokens(self, prompt: int, cached: int, completion: int) -> None: ...

    def mismatch(self, output: str) -> None:
        """A worker's output disagreed with itself, or with what was asked."""
