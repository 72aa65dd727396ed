"""Starts SGLang's `Engine`, its loop and its HTTP API. SGLang is imported only here, and late."""

import asyncio
import inspect
import logging
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from importlib import metadata
from typing import Any

from tokenway.fleet.hub import locate
from tokenway_worker.api.listening import cannot_listen
from tokenway_worker.core.job import RowKind
from tokenway_worker.core.model_card import RESERVED_FOR_OUTPUT, ModelCard, read_model_card
from tokenway_worker.engines.sglang.engine import SglangEngine, setting
from tokenway_worker.errors import StartupError
from tokenway_worker.settings import WorkerSettings

# The worker reaches into the engine, whose insides change between releases. For each series that
# it knows, this is the first patch release that it was run with.
_FIRST_PATCH = {(0, 5): 23, (1, 0): 1}
# The worker's settings that SGLang has too, under the same names.
_SHARED_SETTINGS = (
    "host",
    "api_key",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_ca_certs",
    "model_path",
    "tokenizer_path",
    "served_model_name",
    "context_length",
    "weight_version",
    "skip_tokenizer_init",
    "stream_interval",
    "random_seed",
    "disaggregation_mode",
    "disaggregation_bootstrap_port",
)
_REFUSED_FLAGS = {
    "--port": "give the worker --port, or --engine-http-port",
    "--model": "give the worker --model-path, before the --",
    "--grpc-mode": "the worker is the gRPC server",
    "--smg-grpc-mode": "the worker is the gRPC server",
    "--grpc-port": "the worker is the gRPC server",
    "--incremental-streaming-output": "the worker reads the engine's cumulative output",
    "--is-embedding": "serve embeddings with SGLang itself",
    "--tokenizer-worker-num": "the router tokenizes",
} | {
    f"--{name.replace('_', '-')}": "it is a flag of the worker, so give it before the --"
    for name in _SHARED_SETTINGS
}


def engine_arguments(settings: WorkerSettings, engine_flags: Sequence[str]) -> list[str]:
    if settings.protocol != "grpc":
        raise StartupError("--engine sglang serves gRPC; for its HTTP API, add --engine-http-port")
    if settings.disaggregation_bootstrap_port == 0:
        raise StartupError("--disaggregation-bootstrap-port: SGLang cannot pick a free one")
    for flag in (word.partition("=")[0] for word in engine_flags):
        if flag in _REFUSED_FLAGS:
            raise StartupError(f"{flag} cannot go to the engine: {_REFUSED_FLAGS[flag]}")
    given = {name: getattr(settings, name) for name in _SHARED_SETTINGS}
    given["port"] = settings.engine_http_port or settings.port
    if settings.sampling_defaults != "model":  # It can also come among the engine's own flags.
        given["sampling_defaults"] = settings.sampling_defaults
    # SGLang sets up the whole process's logging anew.
    given["log_level"] = logging.getLevelName(logging.root.level).lower()
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in given.items()
        if value is not None and value is not False
    ] + list(engine_flags)


def check_version() -> None:
    try:
        version = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        message = "--engine sglang needs the sglang package in this Python environment"
        raise StartupError(message) from None
    major, minor, patch, *_ = map(int, [*re.findall(r"\d+", version), 0, 0, 0])
    if patch < _FIRST_PATCH.get((major, minor), patch + 1):
        known = " and ".join(f"{a}.{b} from {a}.{b}.{c} on" for (a, b), c in _FIRST_PATCH.items())
        raise StartupError(
            f"--engine sglang does not know SGLang {version}. It knows {known}. "
            "Install one of those, or serve with `python -m sglang.launch_server`."
        )


def launch(
    settings: WorkerSettings, engine_flags: Sequence[str], stack: ExitStack
) -> tuple[SglangEngine, Any]:
    """Gives our engine, and SGLang's, which `stack` shuts down."""
    arguments = engine_arguments(settings, engine_flags)
    check_version()
    if os.environ.get("SGLANG_RUST_SERVER", "").lower() in ("1", "true", "yes", "y"):
        raise StartupError("unset SGLANG_RUST_SERVER: the worker is the gRPC server")
    for wait in "BOOTSTRAP", "WAITING":
        seconds = str(round(settings.disaggregation_timeout))
        os.environ.setdefault(f"SGLANG_DISAGGREGATION_{wait}_TIMEOUT", seconds)

    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    native = stack.enter_context(Engine(server_args=prepare_server_args(arguments)))
    manager = native.tokenizer_manager
    if not manager.is_generation:
        raise StartupError("--engine sglang only generates; serve embeddings with SGLang itself")
    engine = SglangEngine(
        manager,
        GenerateReqInput,
        _model_card(manager, settings),
        native._scheduler_init_result.scheduler_infos[0]["max_total_num_tokens"],
        _row_shapes(manager),
        _has_sampling_masks(manager),
    )
    return engine, native


def _model_card(manager: Any, settings: WorkerSettings) -> ModelCard:
    """The engine's figures outrank the files'. A small KV pool shortens the context."""
    model = manager.model_config
    card = read_model_card(locate(settings.model_path), settings)
    return replace(
        card,
        vocab_size=model.vocab_size,
        context_length=manager.max_req_input_len + RESERVED_FOR_OUTPUT,
        eos_ids=tuple(sorted({*card.eos_ids, *(model.hf_eos_token_id or ())})),
        sampling_defaults=model.get_default_sampling_params(),
        preferred_sampling=manager.preferred_sampling_params or {},
    )


def _row_shapes(manager: Any) -> dict[RowKind, tuple[int, ...]]:
    from sglang.srt.configs.model_config import get_num_indexer_layers

    config = manager.model_config.hf_text_config
    shapes: dict[RowKind, tuple[int, ...]] = {}
    if setting(manager, "enable_return_routed_experts"):
        shapes["routed_experts"] = (config.num_hidden_layers, config.num_experts_per_tok)
    if setting(manager, "enable_return_indexer_topk") and setting(manager, "device") in (
        "cuda",
        "npu",
    ):
        shapes["indexer_topk"] = (get_num_indexer_layers(config), getattr(config, "index_topk", 0))
    mode = setting(manager, "return_hidden_states_mode")
    is_full = mode == "full" or (mode != "last" and setting(manager, "enable_return_hidden_states"))
    # A prefill engine keeps none, so a pair would lack the prompt's.
    if is_full and _is_single(manager):
        shapes["hidden_states"] = (manager.model_config.hidden_size,)
    return {kind: shape for kind, shape in shapes.items() if all(shape)}


def _has_sampling_masks(manager: Any) -> bool:
    from sglang.srt.environ import envs

    travels = _is_single(manager) or envs.SGLANG_ENABLE_DISAGG_SAMPLING_MASK.get()
    return bool(travels and setting(manager, "sampling_backend") != "ascend")


def _is_single(manager: Any) -> bool:
    return bool(setting(manager, "disaggregation_mode") == "null")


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
