"""The HTTP server around the routes."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway_worker.call_log import CallLog
from tokenway_worker.errors import RequestError
from tokenway_worker.http_face.failures import error_object, status_of
from tokenway_worker.http_face.replying import json_response
from tokenway_worker.http_face.reports import Reports
from tokenway_worker.http_face.routes import Routes
from tokenway_worker.listening import cannot_listen
from tokenway_worker.security import is_authorized, tls_context
from tokenway_worker.worker import Worker

logger = logging.getLogger(__name__)

_MAX_BODY_BYTES = 256 << 20
# SGLang's figure, which a router's pool of connections has to cope with.
_IDLE_CONNECTION_SECONDS = 5
_OPEN_PATHS = ("/health", "/metrics")


@asynccontextmanager
async def serve_http(worker: Worker, calls: CallLog) -> AsyncIterator[int]:
    """Gives the port."""
    settings = worker.settings
    tls = tls_context(settings)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open = request.path.startswith(_OPEN_PATHS)
        if not (is_open or is_authorized(request.headers.get("Authorization"), settings)):
            return json_response({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except RequestError as error:
            logger.info("%s ended with %d: %s", request.path, status_of(error), error)
            return json_response(error_object(error), status_of(error))

    app = web.Application(middlewares=[guard], client_max_size=_MAX_BODY_BYTES)
    app.add_routes([*Routes(worker, calls).routes(), *Reports(worker).routes()])
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, keepalive_timeout=_IDLE_CONNECTION_SECONDS
    )
    await runner.setup()
    try:
        site = web.TCPSite(runner, settings.host, settings.port, ssl_context=tls, backlog=4096)
        try:
            await site.start()
        except OSError as error:
            raise cannot_listen(settings.host, settings.port) from error
        yield runner.addresses[0][1]
    finally:
        await _break_connections(runner)
        await runner.cleanup()


async def _break_connections(runner: web.AppRunner) -> None:
    """Left alone, aiohttp would wait for the running requests."""
    for site in runner.sites:
        await site.stop()
    for connection in runner.server.connections if runner.server else ():
        if connection.transport:
            connection.transport.abort()
