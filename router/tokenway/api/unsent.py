"""Waits until a slow client has been sent the end of a reply that is complete."""

import asyncio
import fcntl
import termios
from collections.abc import Callable, Iterable
from contextlib import suppress

_POLL_SECONDS = 0.02
_NO_BYTES = bytes(4)


async def until_sent(transports: Callable[[], Iterable[asyncio.Transport | None]]) -> None:
    while any(transport and _has_unsent(transport) for transport in transports()):
        # Looks twice: a fast reader can empty the kernel's queue just before the loop refills it.
        while any(transport and _has_unsent(transport) for transport in transports()):
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)


def _has_unsent(transport: asyncio.Transport) -> bool:
    if transport.get_write_buffer_size():
        return True
    # TLS does not count what it has encrypted. While any of that waits, so does the kernel's queue.
    if transport.get_extra_info("sslcontext") and (sock := transport.get_extra_info("socket")):
        with suppress(OSError, ValueError):  # The socket is closed, or the system is not Linux.
            return fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, _NO_BYTES) != _NO_BYTES
    return False
