"""A gRPC server bound to one address, for the router's door and for workers."""

from collections.abc import Sequence

import grpc

from tokenway.config.reliability import ClientLimits
from tokenway_pipeline.base.limits import MAX_INT32

_MAX_CALLS_AWAITING_A_HANDLER = 100_000
_OPTIONS = [
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # gRPC starts to cancel calls when a burst leaves a thousand of them waiting.
    ("grpc.server.max_pending_requests", _MAX_CALLS_AWAITING_A_HANDLER),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_CALLS_AWAITING_A_HANDLER),
]


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def why_not_bound(host: str, port: int) -> str:
    cause = "the port is taken, or the address is not this host's"
    return f"cannot listen on {address(host, port)}: {cause}"


def bind_server(
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    *,
    max_message_bytes: int,
    shared: bool = False,
    limits: ClientLimits | None = None,
) -> tuple[grpc.aio.Server, int]:
    """A server that has yet to be started, and its port."""
    options = [
        *_OPTIONS,
        # With gRPC's default, a second server would silently share a port that is taken.
        ("grpc.so_reuseport", int(shared)),
        ("grpc.max_receive_message_length", min(max_message_bytes, MAX_INT32)),
    ]
    if limits is not None:
        options += [
            ("grpc.server_handshake_timeout_ms", _milliseconds(limits.head)),
            ("grpc.max_connection_idle_ms", _milliseconds(limits.idle)),
        ]
    server = grpc.aio.server(options=options, interceptors=interceptors)
    try:
        if credentials:
            return server, server.add_secure_port(address(host, port), credentials)
        return server, server.add_insecure_port(address(host, port))
    except RuntimeError as error:
        raise OSError(why_not_bound(host, port)) from error


def _milliseconds(seconds: float) -> int:
    return max(1, int(min(seconds * 1000, MAX_INT32)))
