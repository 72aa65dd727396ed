"""Serves an aiohttp application on a port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from tokenway.options import ConfigError


@asynccontextmanager
async def listen(app: web.Application, host: str, port: int, flag: str) -> AsyncIterator[str]:
    """Gives the URL that reaches it from this machine."""
    host = host.strip("[]")
    # A client that hangs up cancels its handler, which stops its work on the workers.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            raise ConfigError(f"{flag}: cannot listen on {host}:{port}: {error}") from None
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        yield f"http://{f'[{shown}]' if ':' in shown else shown}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
