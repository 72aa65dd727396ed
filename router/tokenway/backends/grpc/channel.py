"""The connections to one gRPC worker, whichever service it turns out to have."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode
from grpc.aio import AioRpcError

from tokenway.backends.address import Endpoint
from tokenway.backends.background import BackgroundCalls
from tokenway.backends.grpc.call import worker_error
from tokenway.backends.transports.grpcio import GrpcioTransport
from tokenway.backends.transports.http2.transport import Http2Transport
from tokenway.backends.transports.interface import Transport
from tokenway_pipeline.base.errors import WorkerError

# By the names that `--grpc-transport` takes.
TRANSPORTS: dict[str, Callable[[Endpoint], Transport]] = {
    "http2": Http2Transport,
    "grpcio": GrpcioTransport,
}


Reply = TypeVar("Reply", bound=Message)
_CONTROL_SECONDS = 10.0
_STANDARD_HEALTH = "/grpc.health.v1.Health/Check"


class UnimplementedError(WorkerError):
    """The worker does not have the call."""


class GrpcChannel:
    """Each `method` is a whole path, like `/package.Service/Method`."""

    def __init__(self, endpoint: Endpoint, transport: str) -> None:
        self.endpoint = endpoint
        self.streams = TRANSPORTS[transport](endpoint)  # for what carries tokens
        self.control = GrpcioTransport(endpoint)
        self._unawaited = BackgroundCalls()

    async def call(
        self, method: str, request: Message, reply: type[Reply], timeout: float = _CONTROL_SECONDS
    ) -> Reply:
        try:
            answer = await self.control.call(method, request.SerializeToString(), timeout)
            return reply.FromString(answer)
        except AioRpcError as error:
            failure = worker_error(error.code(), error.details() or "")
            if error.code() is StatusCode.UNIMPLEMENTED:
                raise UnimplementedError(failure.status, failure.message) from None
            raise failure from None
        except DecodeError:
            name = method.rpartition("/")[2]
            raise WorkerError(502, f"the worker's answer to {name} is malformed") from None

    async def check_health(self, method: str, reply: type[Any], timeout: float) -> None:
        """Without `method`, asks the standard service. Without that too, any answer will do."""
        try:
            answer = await self.call(method, Empty(), reply, timeout)
            is_healthy, words = answer.healthy, answer.message
        except UnimplementedError:
            is_healthy, words = await self._is_serving(timeout), "it is not serving"
        if not is_healthy:
            raise WorkerError(503, f"the worker says that it is unhealthy: {words}")

    def send(self, method: str, request: Message) -> asyncio.Task[Any]:
        """A call whose answer nobody need wait for."""
        call = self.control.call(method, request.SerializeToString(), _CONTROL_SECONDS)
        return self._unawaited.start(call)

    async def implements(self, method: str) -> bool:
        """Makes the call with an empty request, so it must be one that only reads."""
        try:
            await self.control.call(method, b"", _CONTROL_SECONDS)
        except AioRpcError as error:
            if error.code() is StatusCode.UNIMPLEMENTED:
                return False
            raise worker_error(error.code(), error.details() or "") from None
        return True

    async def close(self) -> None:
        await self._unawaited.finish()
        await self.streams.close()
        await self.control.close()

    async def _is_serving(self, timeout: float) -> bool:
        from grpc_health.v1.health_pb2 import HealthCheckResponse

        try:
            answer = await self.call(_STANDARD_HEALTH, Empty(), HealthCheckResponse, timeout)
        except UnimplementedError:
            return True
        return answer.status == HealthCheckResponse.SERVING
