"""Serves the methods of `tokenway.v1.Inference` on the door's port."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

import grpc
from google.protobuf.message import Message

from tokenway.api.grpc.calls import Context, fail, guarded, read_request
from tokenway.api.grpc.dialect import MessageDialect
from tokenway.api.grpc.exchange import GrpcExchange
from tokenway.api.grpc.listening import bind_server
from tokenway.api.grpc.parsing import parse_request
from tokenway.api.grpc.standard import SERVICE, add_health, add_reflection
from tokenway.api.handlers import Handlers
from tokenway.api.http.controls import AbortBody
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.config.tls import KeyPair, ServerTls
from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.dialects import DIALECTS
from tokenway_pipeline.dialects.openai.chat import ChatDialect
from tokenway_pipeline.dialects.sglang.generate import GenerateDialect

# For the statuses of the calls that have just ended.
_FAREWELL_SECONDS = 0.5


@asynccontextmanager
async def listen_grpc(
    config: RouterConfig,
    handlers: Handlers,
    port: int,
    tls: ServerTls | None,
    *,
    shared: bool = False,
) -> AsyncIterator[int]:
    """Gives the port. With `shared`, other processes may listen on it too."""
    try:
        server, port = bind_server(
            config.host,
            port,
            _credentials(tls) if tls else None,
            max_message_bytes=config.max_payload_size,
            shared=shared,
            limits=config.client_limits(),
        )
    except OSError as error:
        raise ConfigError(f"--grpc-port: {error}") from None
    add_inference(server, handlers)
    add_health(server, handlers.status.is_ready)
    add_reflection(server, handlers.tenants)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(_FAREWELL_SECONDS)


def _credentials(tls: ServerTls) -> grpc.ServerCredentials:
    in_use = tls.pair

    def configuration(pair: KeyPair) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(pair.key, pair.chain)])

    def if_changed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake, on a thread of its own."""
        nonlocal in_use
        earlier, in_use = in_use, tls.pair
        return None if in_use == earlier else configuration(in_use)

    # The stubs leave out the None, which grpcio documents.
    return grpc.dynamic_ssl_server_credentials(configuration(in_use), if_changed)  # type: ignore[arg-type]


# By method: the HTTP route that it mirrors, and its request.
_MIRRORED: Mapping[str, tuple[str, type[Message]]] = {
    "Generate": (GenerateDialect.path, pb.GenerateRequest),
    "Chat": (ChatDialect.path, pb.ChatRequest),
}


def add_inference(server: grpc.aio.Server, handlers: Handlers) -> None:
    async def infer(
        name: str, stream: bool, context: Context, headers: Mapping[str, str], tenant: Tenant
    ) -> None:
        path, kind = _MIRRORED[name]
        client = GrpcExchange(context, headers, MessageDialect(DIALECTS[path], kind, stream=stream))
        try:
            await handlers.inference[path].answer(client, tenant)
        except asyncio.CancelledError:
            if not client.is_cut_off:
                raise
            # Without a status, a client that read again would wait for ever.
            cause = "the client stopped reading for longer than --reply-stall-timeout-secs"
            fail(context, TokenwayError(408, cause, code="reply_stalled"))
        finally:
            client.close()

    async def abort(context: Context, *_: object) -> None:
        request = parse_request(await read_request(context, handlers.uploads), pb.AbortRequest)
        body = AbortBody(
            rid=request.rid, rid_prefix=request.rid_prefix, abort_all=request.abort_all
        )
        outcome = await handlers.controls.abort_some(body)
        if await handlers.controls.is_unconfirmed(outcome):
            names = (f"{f.get('worker') or f['process']}: {f['error']}" for f in outcome.failed)
            raise TokenwayError(504, "; ".join(names), code="unconfirmed")
        await context.write(pb.AbortReply(aborted=outcome.aborted).SerializeToString())

    methods = {"Abort": guarded(abort, handlers.tenants.check_admin)}
    for name in _MIRRORED:
        methods[name] = guarded(partial(infer, name, False), handlers.tenants.identify)
        methods[f"{name}Stream"] = guarded(partial(infer, name, True), handlers.tenants.identify)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
