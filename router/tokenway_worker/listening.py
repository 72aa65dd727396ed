"""A worker's gRPC server, and what it says when it cannot listen."""

from collections.abc import Sequence

import grpc

from tokenway.api import grpc_listening
from tokenway.api.grpc_listening import address as address
from tokenway_worker.errors import StartupError

_MAX_MESSAGE_BYTES = 256 << 20


def cannot_listen(host: str, port: int) -> StartupError:
    return StartupError(grpc_listening.why_not_bound(host, port))


def bind_server(
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None = None,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
) -> tuple[grpc.aio.Server, int]:
    """A server that has yet to be started, and its port."""
    try:
        return grpc_listening.bind_server(
            host, port, credentials, interceptors, max_message_bytes=_MAX_MESSAGE_BYTES
        )
    except OSError as error:
        raise StartupError(str(error)) from error
