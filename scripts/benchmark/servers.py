"""Starts simulators and routers on loopback, and waits until they serve."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import aiohttp

from benchmark.processes import LOOPBACK, Process, free_port

MODEL_NAME = "bench"
HTTP_WORKER = ("--protocol", "http")


@dataclass(frozen=True, slots=True)
class Router:
    """How to launch one. Tokenway and SMG take the same flags after `command`."""

    name: str
    command: tuple[str, ...]
    version: str


@dataclass(frozen=True, slots=True)
class Server:
    process: Process
    url: str
    port: int
    ready_seconds: float
    metrics_url: str | None = None


@asynccontextmanager
async def start_simulator(
    model: Path, flags: Sequence[str] = (), port: int | None = None
) -> AsyncIterator[Server]:
    """Give `port` to restart a simulator at the address that a router already knows."""
    port = port or free_port()
    command = [
        *(sys.executable, "-m", "tokenway", "worker", "--engine", "sim"),
        *("--host", LOOPBACK, "--port", port),
        *("--model-path", model, "--served-model-name", MODEL_NAME),
        *("--log-level", "warn"),
        *flags,
    ]
    with Process("the simulator", command) as process:
        ready_seconds = await process.wait_until(partial(_accepts_connections, port))
        scheme = "http" if HTTP_WORKER in pairwise(flags) else "grpc"
        yield Server(process, f"{scheme}://{LOOPBACK}:{port}", port, ready_seconds)


@asynccontextmanager
async def start_router(
    router: Router, tokenizer: Path, flags: Sequence[str]
) -> AsyncIterator[Server]:
    """`flags` name the workers, and whatever else departs from the router's defaults."""
    port, metrics_port = free_port(), free_port()
    url = f"http://{LOOPBACK}:{port}"
    command = [
        *router.command,
        *("--host", LOOPBACK, "--port", port),
        *("--prometheus-host", LOOPBACK, "--prometheus-port", metrics_port),
        *("--tokenizer-path", tokenizer),
        *("--log-level", "warn"),
        *flags,
    ]
    with Process(router.name, command) as process:
        async with aiohttp.ClientSession(url) as http:
            ready_seconds = await process.wait_until(partial(_reports_ready, http))
        yield Server(process, url, port, ready_seconds, f"http://{LOOPBACK}:{metrics_port}/metrics")


async def has_workers(url: str, count: int) -> bool:
    """A router calls itself ready as soon as it has one."""
    async with aiohttp.request("GET", url + "/workers") as response:
        return sum(worker["is_healthy"] for worker in (await response.json())["workers"]) == count


async def _accepts_connections(port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection(LOOPBACK, port)
    except OSError:
        return False
    writer.close()
    return True


async def _reports_ready(http: aiohttp.ClientSession) -> bool:
    try:
        async with http.get("/readiness") as response:
            return response.status == 200
    except aiohttp.ClientError:
        return False
