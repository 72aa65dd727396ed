"""gRPC's own health and reflection services."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tokenway.api.access import Tenants
from tokenway.api.grpc.calls import Context, guarded
from tokenway.api.grpc.parsing import parse_request
from tokenway.v1 import inference_pb2 as pb

SERVICE: str = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
# The two versions have the same messages, and clients try either first.
_REFLECTIONS = (reflection.SERVICE_NAME, "grpc.reflection.v1.ServerReflection")
_WATCH_SECONDS = 0.1


def add_health(server: grpc.aio.Server, is_ready: Callable[[], bool]) -> None:
    health = _Health(is_ready)
    codec = (HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString)
    methods = {
        "Check": grpc.unary_unary_rpc_method_handler(health.check, *codec),
        "Watch": grpc.unary_stream_rpc_method_handler(health.watch, *codec),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_HEALTH, methods)])


def add_reflection(server: grpc.aio.Server, tenants: Tenants) -> None:
    servicer = reflection.aio.ReflectionServicer([SERVICE, _HEALTH, reflection.SERVICE_NAME])

    async def reflect(context: Context, *_: object) -> None:
        responses: Any = servicer.ServerReflectionInfo(_requests(context), context)
        async for response in responses:
            await context.write(response.SerializeToString())

    methods = {"ServerReflectionInfo": guarded(reflect, tenants.identify)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, methods) for name in _REFLECTIONS]
    )


async def _requests(context: Context) -> AsyncIterator[reflection_pb2.ServerReflectionRequest]:
    while isinstance(data := await context.read(), bytes):
        yield parse_request(data, reflection_pb2.ServerReflectionRequest)


class _Health:
    """Asks at each call. The library's servicer would have to be told of every change."""

    def __init__(self, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready

    async def check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        response = self._status(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"service: the one here is {SERVICE}")
        return response

    async def watch(
        self, request: HealthCheckRequest, _: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        told = None
        while True:
            if (response := self._status(request.service)) != told:
                yield (told := response)
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in ("", SERVICE):
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._is_ready() else "NOT_SERVING")
