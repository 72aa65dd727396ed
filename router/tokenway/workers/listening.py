"""A gRPC server bound to one address."""

from collections.abc import Sequence

import grpc

from tokenway.workers.errors import StartupError

_MAX_MESSAGE_BYTES = 256 << 20
_MAX_CALLS_AWAITING_A_HANDLER = 100_000
_OPTIONS = [
    # With gRPC's default, a second worker would silently share a port that is taken.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # gRPC starts to cancel calls when a burst leaves a thousand of them waiting.
    ("grpc.server.max_pending_requests", _MAX_CALLS_AWAITING_A_HANDLER),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_CALLS_AWAITING_A_HANDLER),
]


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def cannot_listen(host: str, port: int) -> StartupError:
    return StartupError(
        f"cannot listen on {address(host, port)}: the port is taken, "
        "or the address is not this host's"
    )


def bind_server(
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None = None,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
) -> tuple[grpc.aio.Server, int]:
    """A server that has yet to be started, and its port."""
    server = grpc.aio.server(options=_OPTIONS, interceptors=interceptors)
    try:
        if credentials:
            return server, server.add_secure_port(address(host, port), credentials)
        return server, server.add_insecure_port(address(host, port))
    except RuntimeError as error:
        raise cannot_listen(host, port) from error
