"""A worker's API key and TLS, for both protocols."""

import hmac
import ssl
from pathlib import Path

import grpc

from tokenway_worker.errors import StartupError
from tokenway_worker.settings import WorkerSettings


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
