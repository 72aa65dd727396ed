"""What runs beside the gRPC server: the engine's own loop, and its HTTP API if that is wanted."""

import asyncio
import inspect
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from tokenway_worker.listening import cannot_listen
from tokenway_worker.settings import WorkerSettings


@asynccontextmanager
async def running(native: Any, settings: WorkerSettings) -> AsyncIterator[None]:
    # Left to the first request, this would take SIGTERM away from the worker.
    native.tokenizer_manager.auto_create_handle_loop()
    if settings.engine_http_port is None:
        yield
        return
    server = _http_server(native, settings)
    with _listen(settings.host, settings.engine_http_port) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise cannot_listen(host, port) from error


def _http_server(native: Any, settings: WorkerSettings) -> Any:
    """SGLang's launcher would start a second engine, so its app is given this one."""
    import uvicorn
    from sglang.srt.entrypoints import http_server
    from sglang.srt.utils.auth import add_api_key_middleware

    manager, app = native.tokenizer_manager, http_server.app
    http_server.set_global_state(
        http_server._GlobalState(
            tokenizer_manager=manager,
            template_manager=native.template_manager,
            scheduler_info=native._scheduler_init_result.scheduler_infos[0],
        )
    )
    app.is_single_tokenizer_mode = True
    app.server_args = native.server_args
    app.warmup_thread_kwargs = {"server_args": native.server_args}
    keys = {name: manager.config_value(name) for name in ("api_key", "admin_api_key")}
    if "get_keys" in inspect.signature(add_api_key_middleware).parameters:  # From 1.0 on.
        add_api_key_middleware(app, get_keys=lambda: tuple(keys.values()))
    else:
        add_api_key_middleware(app, **keys)
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            log_level="warning",
            timeout_graceful_shutdown=1,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_ca_certs=settings.ssl_ca_certs,
            ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
        )
    )
    server.capture_signals = nullcontext
    return server
