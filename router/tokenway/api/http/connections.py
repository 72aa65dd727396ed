"""Closes the connections of clients that have stopped sending or reading.

One task looks them all over now and then. A timer for each would cost every request and token.
"""

import asyncio
import heapq
import logging
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

from tokenway.aiohttp_internals import Connection
from tokenway.api.http.wire import unsent_bytes
from tokenway.config.reliability import ClientLimits
from tokenway.descriptors import descriptor_limit, is_crowded

logger = logging.getLogger(__name__)

_LONGEST_PERIOD = 5.0
# While descriptors are short, how long a connection is kept without a request.
_CROWDED_SECONDS = 0.5
_CROWDED_SHARE_TO_CLOSE = 0.2
_CONNECTIONS_PER_TURN = 1000
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


async def close_stopped(
    connections: Callable[[], Sequence[Connection]], limits: ClientLimits
) -> None:
    period = min(_LONGEST_PERIOD, min(limits.head, limits.idle, limits.reply_stall) / 5)
    due = 0.0
    while True:
        await asyncio.sleep(min(period, _CROWDED_SECONDS))
        if (crowded := is_crowded()) or monotonic() >= due:
            unused = []
            for index, connection in enumerate(connections(), 1):
                if _look_over(connection, limits) and crowded:
                    unused.append((connection, connection.state))
                if index % _CONNECTIONS_PER_TURN == 0:
                    await asyncio.sleep(0)
            _make_room([each for each, state in unused if _state(each) == state])
            due = monotonic() + period


def _state(connection: Connection) -> tuple[object, ...] | None:
    """What changes whenever the client gets on. None while it waits for the router."""
    if unsent := unsent_bytes(connection.wire):
        return "reply_stall", unsent, connection.drains
    if connection.is_between_requests:
        awaits_head = connection.has_partial_head or not connection.requests
        return "head" if awaits_head else "idle", connection.requests
    return None


def _look_over(connection: Connection, limits: ClientLimits) -> bool:
    """Whether it stays open, though it has had no request for a while."""
    state, now = _state(connection), monotonic()
    if state != connection.state:
        connection.state, connection.since = state, now
    if state is None:
        return False
    limit = str(state[0])
    if now - connection.since <= getattr(limits, limit):
        return limit != "reply_stall" and now - connection.since >= _CROWDED_SECONDS
    if limit == "reply_stall":
        logger.warning("a client is cut off, having read nothing for %g s", limits.reply_stall)
        # A plain close would look like the end of an HTTP/1.0 stream, and keep the kernel's queue.
        if sock := connection.wire.get_extra_info("socket"):
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    connection.wire.abort()
    return False


def _make_room(unused: list[Connection]) -> None:
    if unused:
        most = int(_CROWDED_SHARE_TO_CLOSE * descriptor_limit())
        oldest = heapq.nsmallest(most, unused, key=lambda connection: connection.since)
        logger.warning("few file descriptors are left: closing %d unused connections", len(oldest))
        for connection in oldest:
            connection.wire.abort()
