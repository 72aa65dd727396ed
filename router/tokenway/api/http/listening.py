"""Serves an aiohttp application on a port."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.aiohttp_internals import bypass_routing, open_connections, watch_connections
from tokenway.api.http.bodies import refuse_malformed
from tokenway.api.http.connections import close_stopped
from tokenway.api.http.wire import until_sent
from tokenway.config.options import ConfigError
from tokenway.config.reliability import ClientLimits

logger = logging.getLogger(__name__)

BACKLOG = 65535
_NEVER = 1e9  # in seconds
_NO_LIMITS = ClientLimits()
# Handlers by path, to which a plain POST goes without aiohttp's routing or middleware.
SHORTCUTS = web.AppKey("shortcuts", dict[str, Handler])


@dataclass(frozen=True, slots=True)
class Listener:
    url: str  # reaches it from this machine
    runner: web.AppRunner

    async def until_flushed(self) -> None:
        await until_sent(lambda: (each.wire for each in open_connections(self.runner)))


@asynccontextmanager
async def listen(
    app: web.Application,
    host: str,
    port: int,
    flag: str,
    tls: ssl.SSLContext | None = None,
    sockets: Sequence[socket.socket] = (),
    limits: ClientLimits = _NO_LIMITS,
) -> AsyncIterator[Listener]:
    """`sockets` are for a port that another process has bound."""
    host = host.strip("[]")
    # A client that hangs up cancels its handler, which stops its work on the workers.
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=0.5,
        keepalive_timeout=_NEVER,
    )
    await runner.setup()
    bypass_routing(runner, app.get(SHORTCUTS, {}))
    watch_connections(runner, refuse_malformed)
    watching = asyncio.create_task(close_stopped(partial(open_connections, runner), limits))
    try:
        try:
            for bound in sockets:
                await web.SockSite(runner, bound, backlog=BACKLOG, ssl_context=tls).start()
            if not sockets:
                await web.TCPSite(runner, host, port, backlog=BACKLOG, ssl_context=tls).start()
        except OSError as error:
            raise ConfigError(f"{flag}: cannot listen on {host}:{port}: {error}") from None
        yield Listener(local_url(host, runner.addresses[0][1], has_tls=bool(tls)), runner)
    finally:
        watching.cancel()
        await runner.cleanup()


def local_url(host: str, port: int, *, has_tls: bool) -> str:
    host = host.strip("[]")
    shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    shown = f"[{shown}]" if ":" in shown else shown
    return f"{'https' if has_tls else 'http'}://{shown}:{port}"


def log_ports(url: str, grpc_port: int | None) -> None:
    if grpc_port is not None:
        logger.info("serving gRPC on port %d", grpc_port)
    logger.info("listening on %s", url)
