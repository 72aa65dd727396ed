"""Starts an engine, or a pair of them, and a router in front."""

import asyncio
import os
import secrets
import shutil
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import aiohttp

from lib.harness.processes import LOOPBACK, BenchmarkError, Process, free_port
from lib.sglang_check.cases import MODEL_NAME
from lib.sglang_check.scheduler_log import SchedulerLog

Way = Literal["http", "tokens", "tokens-incremental", "grpc", "grpc-v1", "extended"]
_HTTP_WAYS = ("http", "tokens", "tokens-incremental")

ROOT = Path(__file__).resolve().parents[3]
ADMIN_KEY = secrets.token_hex()  # for the engines that are started with one
_START_SECONDS = 900
_HIGHEST_ENGINE_PORT = 55535  # In gRPC mode the engine wants this plus 10,000 to be a port too.
# An engine would otherwise claim most of the memory.
_FLAGS = (
    "--max-total-tokens=2048",
    "--max-running-requests=8",
    "--mem-fraction-static=0.2",
    "--dtype=float32",
    "--skip-server-warmup",
    "--enable-return-hidden-states",
    "--disaggregation-transfer-backend=mooncake_tcp",
)
_CPU_FLAGS = ("--device=cpu", "--attention-backend=torch_native", "--disable-overlap-schedule")
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_HOST_IP": LOOPBACK,
    "MC_TCP_BIND_ADDRESS": LOOPBACK,
    "SGLANG_ENABLE_DISAGG_SAMPLING_MASK": "1",
}
# The worker is this checkout's, whichever one the environment was built from.
_SOURCES = [ROOT / part for part in ("pipeline", "router", "scripts")]


@dataclass(frozen=True)
class Setup:
    python: Path
    model: Path
    has_experts: bool
    scheduler_log: SchedulerLog


@dataclass(frozen=True)
class Urls:
    engine: str
    """Its HTTP port, where it has one."""
    router: str
    door: str | None
    caches: list[str]
    """The engines whose caches the router cannot flush."""


@asynccontextmanager
async def serving(
    session: aiohttp.ClientSession,
    setup: Setup,
    way: Way,
    flags: Sequence[str],
    *,
    pair: bool = False,
) -> AsyncIterator[Urls]:
    with ExitStack() as stack:
        processes, urls, engines = [], {}, []
        for role in ("prefill", "decode") if pair else ("null",):
            port = next(p for p in iter(free_port, None) if p <= _HIGHEST_ENGINE_PORT)
            http_port = port if way in _HTTP_WAYS else free_port()
            engines.append(f"http://{LOOPBACK}:{http_port}")
            command = [*_engine_command(setup, way, role, port, http_port), *flags]
            processes.append(stack.enter_context(Process(f"the engine ({role})", command)))
            urls[role] = f"{'http' if way in _HTTP_WAYS else 'grpc'}://{LOOPBACK}:{port}"
        workers = ["--worker-urls", urls.get("null")]
        if pair:
            workers = ["--pd-disaggregation", *(f"--{role}={url}" for role, url in urls.items())]
        async with routing(session, way, workers, engines, processes) as routed:
            yield routed


@asynccontextmanager
async def routing(
    session: aiohttp.ClientSession,
    way: Way,
    workers: Sequence[Any],
    engines: list[str],
    processes: Sequence[Process] = (),
) -> AsyncIterator[Urls]:
    """`workers` are the router's flags for them, and `engines` their HTTP ports."""
    with ExitStack() as stack:
        port, door = free_port(), free_port()
        serve = [sys.executable, "-m", "tokenway", "serve", "--worker-startup-check-interval=1"]
        serve += [f"--port={port}", f"--grpc-port={door}", f"--prometheus-port={free_port()}"]
        serve.append(f"--worker-admin-api-key={ADMIN_KEY}")
        serve += [*workers, *(["--tokenize-in-router"] if way.startswith("tokens") else ())]
        router, url = stack.enter_context(Process("the router", serve)), f"http://{LOOPBACK}:{port}"

        async def is_ready() -> bool:
            if any(process.exit_status is not None for process in processes):
                raise BenchmarkError("an engine exited")
            await asyncio.sleep(0.5)
            try:
                async with session.get(url + "/readiness") as response:
                    return response.ok
            except aiohttp.ClientConnectionError:
                return False

        await router.wait_until(is_ready, _START_SECONDS)
        yield Urls(engines[-1], url, f"{LOOPBACK}:{door}", engines if way == "grpc-v1" else [])


def _engine_command(setup: Setup, way: Way, role: str, port: int, http_port: int) -> list[object]:
    log = setup.scheduler_log
    environment = _ENVIRONMENT | log.environment
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*_SOURCES, log.folder]))
    environment["SGLANG_RUST_SERVER"] = str(int(way == "grpc-v1"))
    python = ["env", *(f"{name}={value}" for name, value in environment.items()), setup.python]
    shared = [f"--model-path={setup.model}", f"--served-model-name={MODEL_NAME}"]
    shared += [f"--host={LOOPBACK}", f"--disaggregation-mode={role}"]
    shared += [f"--disaggregation-bootstrap-port={free_port()}"]
    own = [*_FLAGS, *(() if shutil.which("nvidia-smi") else _CPU_FLAGS)]
    if setup.has_experts and way != "grpc-v1":  # The Rust server refuses the flag.
        own.append("--enable-return-routed-experts")
    if way == "extended":
        shared += [f"--port={port}", f"--engine-http-port={http_port}"]
        return [*python, "-m", "tokenway", "worker", "--engine=sglang", *shared, "--", *own]
    own += {
        "http": [f"--port={port}"],
        "tokens": [f"--port={port}"],
        "tokens-incremental": [f"--port={port}", "--incremental-streaming-output"],
        "grpc": [f"--port={port}", "--grpc-mode", f"--smg-http-sidecar-port={http_port}"],
        "grpc-v1": [f"--port={http_port}", f"--grpc-port={port}", "--incremental-streaming-output"],
    }[way]
    return [*python, "-m", "sglang.launch_server", *shared, *own]
