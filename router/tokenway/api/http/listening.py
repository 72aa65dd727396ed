"""Serves an aiohttp application on a port."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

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
_MOST_ACCEPTED_AT_ONCE = 128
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
    assert runner.server is not None
    acceptor = _Acceptor(runner.server, tls)
    try:
        try:
            for bound in sockets:
                await acceptor.serve(sock=bound)
            if not sockets:
                await acceptor.serve(host=host, port=port)
        except OSError as error:
            raise ConfigError(f"{flag}: cannot listen on {host}:{port}: {error}") from None
        yield Listener(local_url(host, acceptor.port, has_tls=bool(tls)), runner)
    finally:
        watching.cancel()
        acceptor.close()
        await runner.cleanup()


class _Acceptor:
    """libuv accepts one connection in each turn of the loop, and a busy loop has few turns.

    So with each that it accepts, this takes the others that are waiting.
    """

    def __init__(
        self, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        self._protocol, self._tls = protocol, tls
        self._loop = asyncio.get_running_loop()
        self._servers: list[asyncio.Server] = []
        self._sockets: list[socket.socket] = []
        self._starting: set[asyncio.Task[None]] = set()

    @property
    def port(self) -> int:
        return int(self._sockets[0].getsockname()[1])

    async def serve(self, **address: Any) -> None:
        server = await self._loop.create_server(
            self._accept_all, backlog=BACKLOG, ssl=self._tls, **address
        )
        self._servers.append(server)
        for listening in server.sockets:
            self._sockets.append(own := listening.dup())
            own.setblocking(False)

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for listening in self._sockets:
            listening.close()
        for task in self._starting:
            task.cancel()

    def _accept_all(self) -> asyncio.Protocol:
        for listening in self._sockets:
            with suppress(OSError):  # None is left, or no descriptor is, which libuv deals with.
                for _ in range(_MOST_ACCEPTED_AT_ONCE):
                    task = self._loop.create_task(self._start(listening.accept()[0]))
                    self._starting.add(task)
                    task.add_done_callback(self._starting.discard)
        return self._protocol()

    async def _start(self, accepted: socket.socket) -> None:
        with suppress(OSError):  # The client left, or its handshake failed.
            await self._loop.connect_accepted_socket(self._protocol, accepted, ssl=self._tls)


def local_url(host: str, port: int, *, has_tls: bool) -> str:
    host = host.strip("[]")
    shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    shown = f"[{shown}]" if ":" in shown else shown
    return f"{'https' if has_tls else 'http'}://{shown}:{port}"


def log_ports(url: str, grpc_port: int | None) -> None:
    if grpc_port is not None:
        logger.info("serving gRPC on port %d", grpc_port)
    logger.info("listening on %s", url)
