"""Tells a gRPC worker from an HTTP one, for pods that say neither."""

import asyncio
import logging
from contextlib import closing

logger = logging.getLogger(__name__)

# A server that speaks HTTP/1.1 answers in kind. A gRPC server opens with a frame of HTTP/2.
_QUESTION = b"HEAD / HTTP/1.1\r\nHost: worker\r\nConnection: close\r\n\r\n"
_SETTINGS_FRAME = 4


async def detect_protocol(host: str, port: int, timeout: float, longest_pause: float) -> str:
    """Asks until it gets an answer."""
    pause, has_warned = 0.05, False
    while True:
        try:
            async with asyncio.timeout(timeout):
                return await _ask(host, port)
        except (OSError, EOFError) as error:
            if not has_warned:
                logger.warning(
                    "%s, port %d, answers neither gRPC nor HTTP (%r); check "
                    "--service-discovery-port, and for TLS give --service-discovery-protocol",
                    host,
                    port,
                    error,
                )
            has_warned = True
        await asyncio.sleep(pause)
        pause = min(pause * 2, longest_pause)


async def _ask(host: str, port: int) -> str:
    reader, writer = await asyncio.open_connection(host, port)
    with closing(writer):
        writer.write(_QUESTION)
        opening = await reader.readexactly(5)
    if opening == b"HTTP/":
        return "http"
    if opening[3] == _SETTINGS_FRAME:
        return "grpc"
    raise ConnectionError(f"it opened with {opening!r}")
