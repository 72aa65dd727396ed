"""What an adapter needs from a gRPC transport: bytes out, and messages pushed back."""

from typing import Protocol

from grpc import StatusCode

MAX_MESSAGE_BYTES = 256 * 1024 * 1024
# Generous, since the details of an error travel in the trailers and can quote a request.
MAX_HEADER_BYTES = 1024 * 1024

# Lower-case names, and values in printable ASCII.
Metadata = tuple[tuple[str, str], ...]


class Listener(Protocol):
    """Receives one call's answer, on the event loop and never from inside a call to the transport.

    A listener that raises ends its own call with INTERNAL, and no other.
    """

    def on_message(self, message: bytes) -> None: ...

    def on_close(self, code: StatusCode, details: str) -> None:
        """Comes last and exactly once, unless the call was cancelled first."""


class Stream(Protocol):
    """An open call. Each method is safe to repeat, and to call from the listener."""

    def cancel(self) -> None:
        """End the call on the server. The listener hears nothing more."""

    def pause(self) -> None:
        """Stop granting this call's window. What is already granted may still arrive."""

    def resume(self) -> None: ...


class Transport(Protocol):
    """Calls to one server. It connects when first needed, and again after a loss."""

    def open(
        self, method: str, request: bytes, listener: Listener, metadata: Metadata = ()
    ) -> Stream:
        """Start a call to `/package.Service/Method`. Every failure goes to the listener."""

    async def close(self) -> None:
        """End the open calls with UNAVAILABLE and drop the connections."""
