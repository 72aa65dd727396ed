"""What the gRPC and HTTP servers share: binding, the API key, TLS and the log of calls."""

import hmac
import ssl
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import grpc
from smg_grpc_proto.generated.sglang_scheduler_pb2 import GenerateRequest

from tokenway.api.grpc import listening as grpc_listening
from tokenway_worker.errors import StartupError
from tokenway_worker.settings import WorkerSettings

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


def is_authorized(header: str | bytes | None, settings: WorkerSettings) -> bool:
    if not settings.api_key:
        return True
    scheme, _, key = str(header).partition(" ")
    matches = hmac.compare_digest(key.encode(errors="replace"), settings.api_key.encode())
    return matches and scheme.lower() == "bearer"


def tls_context(settings: WorkerSettings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile or settings.ssl_ca_certs:
            raise StartupError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    flags = "--ssl-certfile and --ssl-keyfile"
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        if settings.ssl_ca_certs:
            flags = "--ssl-ca-certs"
            context.load_verify_locations(settings.ssl_ca_certs)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise StartupError(f"cannot load {flags}: {error}") from None
    return context


def grpc_credentials(settings: WorkerSettings) -> grpc.ServerCredentials | None:
    # gRPC would report a bad file as a failure to bind.
    if not (tls_context(settings) and settings.ssl_certfile):
        return None
    key = Path(settings.ssl_keyfile or settings.ssl_certfile).read_bytes()
    client_ca = Path(settings.ssl_ca_certs).read_bytes() if settings.ssl_ca_certs else None
    return grpc.ssl_server_credentials(
        [(key, Path(settings.ssl_certfile).read_bytes())], client_ca, client_ca is not None
    )


class CallLog:
    """The latest calls to a worker, oldest first, for tests to look at."""

    def __init__(self, length: int) -> None:
        self.requests: deque[GenerateRequest] = deque(maxlen=length)
        self.bodies: deque[bytes] = deque(maxlen=length)
        self.headers: deque[Mapping[str, str | bytes]] = deque(maxlen=length)
        self.aborts: deque[str] = deque(maxlen=length)
