"""What the pipeline needs from the door that a request came in by."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from tokenway_pipeline.base.lazy_bytes import ReplyBytes


class Client(Protocol):
    """The way back to whoever asked. Nothing is sent before the first `send` or `stream`."""

    def begin(self, reply_id: str, warnings: Sequence[str], *, is_stream: bool) -> None:
        """The request is accepted. A stream's connection may be kept alive from now on."""

    def set_head(self, status: int, headers: Mapping[str, str]) -> None:
        """Pass on a worker's own status and headers."""

    def send(self, body: bytes | Iterator[bytes], length: int | None = None) -> None:
        """Answer with one whole body. A large one comes in pieces, which are read later."""

    def stream(self, events: ReplyBytes) -> bool:
        """Write server-sent events. False means that the client is not keeping up."""

    def end_stream(self, events: ReplyBytes) -> None:
        """Write the last events."""

    def fail_stream(self, events: bytes) -> None:
        """The request is about to fail. If its stream has begun, these events are to say so."""

    def when_drained(self, callback: Callable[[], None]) -> None:
        """Call back once the client has caught up."""
