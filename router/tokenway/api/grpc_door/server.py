"""Serves the gRPC door on its port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import grpc

from tokenway.api.grpc_door.service import add_inference
from tokenway.api.grpc_door.standard import add_health, add_reflection
from tokenway.api.grpc_listening import bind_server
from tokenway.api.handlers import Handlers
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError

# For the statuses of the calls that have just ended.
_FAREWELL_SECONDS = 0.5


@asynccontextmanager
async def listen_grpc(
    config: RouterConfig, handlers: Handlers, port: int, *, shared: bool = False
) -> AsyncIterator[int]:
    """Gives the port. With `shared`, other processes may listen on it too."""
    try:
        server, port = bind_server(
            config.host,
            port,
            _credentials(config),
            max_message_bytes=config.max_payload_size,
            shared=shared,
        )
    except OSError as error:
        raise ConfigError(f"--grpc-port: {error}") from None
    add_inference(server, handlers, config)
    add_health(server, handlers.status.is_ready)
    add_reflection(server, config.api_key)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(_FAREWELL_SECONDS)


def _credentials(config: RouterConfig) -> grpc.ServerCredentials | None:
    if not config.server_cert_path:
        return None
    chain = Path(config.server_cert_path).read_bytes()
    key = Path(config.server_key_path).read_bytes() if config.server_key_path else chain
    return grpc.ssl_server_credentials([(key, chain)])
