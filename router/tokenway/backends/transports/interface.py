"""What an adapter needs from a gRPC transport: bytes out, and messages pushed back."""

import logging
from typing import Protocol

from grpc import StatusCode

MAX_MESSAGE_BYTES = 256 * 1024 * 1024
# Generous, since the details of an error travel in the trailers and can quote a request.
MAX_HEADER_BYTES = 1024 * 1024

# Lower-case names, and values in printable ASCII.
Metadata = tuple[tuple[str, str], ...]

logger = logging.getLogger(__name__)

# How often a call is sent to a server that refuses it unprocessed.
MAX_ATTEMPTS = 4

# Begins the details of a call that failed through no fault of the server.
OWN_FAULT = "in the router, "
TRANSPORT_CLOSED = (StatusCode.UNAVAILABLE, "the transport is closed")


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
        """The listener hears nothing more. The server hears soon, if it has not answered yet."""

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


def listener_failure(error: Exception) -> tuple[StatusCode, str]:
    """Log what a listener raised, and give its call's status, which a client may get to see."""
    logger.error("A listener failed on a message", exc_info=error)
    return StatusCode.INTERNAL, f"{OWN_FAULT}handling a message raised {type(error).__name__}"


def report_close(listener: Listener, code: StatusCode, details: str) -> None:
    """Tell a listener how its call ended, without letting it disturb the other calls."""
    try:
        listener.on_close(code, details)
    except Exception:
        logger.exception("A listener failed at the end of its call")
