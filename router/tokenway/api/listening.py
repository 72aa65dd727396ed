"""Serves an aiohttp application on a port."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from tokenway.options import ConfigError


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
