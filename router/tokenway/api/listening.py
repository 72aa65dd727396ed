"""Serves an aiohttp application on a port."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.options import ConfigError

# Handlers by path, to which a plain POST goes without aiohttp's routing or middleware.
SHORTCUTS = web.AppKey("shortcuts", dict[str, Handler])


@dataclass(frozen=True, slots=True)
class Listener:
    url: str  # reaches it from this machine
    runner: web.AppRunner

    async def until_flushed(self) -> None:
        """A slow client may not have read the end of a reply that is complete."""
        server = self.runner.server
        while server and any(
            connection.transport and connection.transport.get_write_buffer_size()
            for connection in server.connections
        ):
            await asyncio.sleep(0.02)


@asynccontextmanager
async def listen(
    app: web.Application, host: str, port: int, flag: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[Listener]:
    host = host.strip("[]")
    # A client that hangs up cancels its handler, which stops its work on the workers.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    _take_shortcuts(runner.server, app.get(SHORTCUTS, {}))
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=65535, ssl_context=tls).start()
        except OSError as error:
            raise ConfigError(f"{flag}: cannot listen on {host}:{port}: {error}") from None
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        shown = f"[{shown}]" if ":" in shown else shown
        yield Listener(f"{'https' if tls else 'http'}://{shown}:{runner.addresses[0][1]}", runner)
    finally:
        await runner.cleanup()


def _take_shortcuts(server: Any, shortcuts: dict[str, Handler]) -> None:
    by_routing: Handler = server.request_handler

    def handle(request: web.Request) -> Awaitable[web.StreamResponse]:
        is_plain = request.method == "POST" and "Expect" not in request.headers
        return (shortcuts.get(request.raw_path, by_routing) if is_plain else by_routing)(request)

    server.request_handler = handle
