"""The methods of `tokenway.v1.Inference`."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import grpc

from tokenway.api.access import check_key
from tokenway.api.controls import AbortBody
from tokenway.api.grpc_door.calls import read_headers, read_request
from tokenway.api.grpc_door.exchange import GrpcExchange
from tokenway.api.grpc_door.parsing import parse_request
from tokenway.api.grpc_door.statuses import Context, fail
from tokenway.api.handlers import Handlers
from tokenway.config import RouterConfig
from tokenway.observability.logs import REQUEST_ID_HEADER, request_id
from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.errors import TokenwayError
from tokenway_pipeline.preparation.prepared import Route

SERVICE: str = pb.DESCRIPTOR.services_by_name["Inference"].full_name

Method = Callable[[Context, Mapping[str, str]], Awaitable[None]]


def add_inference(server: grpc.aio.Server, handlers: Handlers, config: RouterConfig) -> None:
    async def infer(
        route: Route, stream: bool, context: Context, headers: Mapping[str, str]
    ) -> None:
        client = GrpcExchange(context, headers, route, stream=stream)
        try:
            await handlers.inference[route].answer(client)
        finally:
            client.close()

    async def abort(context: Context, _: Mapping[str, str]) -> None:
        request = parse_request(await read_request(context), pb.AbortRequest)
        body = AbortBody(rid=request.rid, abort_all=request.abort_all)
        reply = pb.AbortReply(aborted=await handlers.controls.abort_some(body))
        await context.write(reply.SerializeToString())

    methods = {"Abort": guarded(abort, config.admin_api_key or config.api_key)}
    for name, route in (("Generate", Route.GENERATE), ("Chat", Route.CHAT)):
        methods[name] = guarded(partial(infer, route, False), config.api_key)
        methods[f"{name}Stream"] = guarded(partial(infer, route, True), config.api_key)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])


def guarded(method: Method, key: str | None) -> "grpc.RpcMethodHandler[bytes, bytes]":
    """Every method streams both ways, which looks the same on the wire as one message each way.

    gRPC then calls it before the request has arrived, so none is read without the key.
    """

    async def check_then_run(_requests: object, context: Context) -> None:
        headers = read_headers(context)
        try:
            if key:
                check_key(headers, key)
            await method(context, headers)
        except TokenwayError as error:
            await context.send_initial_metadata([(REQUEST_ID_HEADER.lower(), request_id(headers))])
            fail(context, error)

    return grpc.stream_stream_rpc_method_handler(check_then_run)
