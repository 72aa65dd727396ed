"""The gRPC server around the servicer."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from tokenway_worker.call_log import CallLog
from tokenway_worker.grpc_face.servicer import Context, Servicer
from tokenway_worker.listening import bind_server
from tokenway_worker.security import grpc_credentials, is_authorized
from tokenway_worker.settings import WorkerSettings
from tokenway_worker.worker import Worker


@asynccontextmanager
async def serve_grpc(worker: Worker, calls: CallLog) -> AsyncIterator[int]:
    """Gives the port."""
    settings = worker.settings
    guards = [_KeyGuard(settings)] if settings.api_key else []
    server, port = bind_server(settings.host, settings.port, grpc_credentials(settings), guards)
    await Servicer(worker, calls).add_to(server)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(None)


class _KeyGuard(grpc.aio.ServerInterceptor):
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if is_authorized(dict(details.invocation_metadata).get("authorization"), self._settings):
            return await continuation(details)
        return grpc.unary_stream_rpc_method_handler(_refuse)


async def _refuse(_request: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the API key is missing or wrong")
