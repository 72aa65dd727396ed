"""The endings that every transport reports alike."""

import logging

from grpc import StatusCode

from tokenway.backends.transports.interface import Listener

logger = logging.getLogger(__name__)

# How often a call is sent to a server that refuses it unprocessed.
MAX_ATTEMPTS = 4

TRANSPORT_CLOSED = (StatusCode.UNAVAILABLE, "the transport is closed")


def listener_failure(error: Exception) -> tuple[StatusCode, str]:
    """Log what a listener raised, and give its call's status, which a client may get to see."""
    logger.error("A listener failed on a message", exc_info=error)
    return StatusCode.INTERNAL, f"handling a message raised {type(error).__name__}"


def report_close(listener: Listener, code: StatusCode, details: str) -> None:
    """Tell a listener how its call ended, without letting it disturb the other calls."""
    try:
        listener.on_close(code, details)
    except Exception:
        logger.exception("A listener failed at the end of its call")
