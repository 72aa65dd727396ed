"""Finds the routers' executables, and starts them and simulators on loopback."""

import asyncio
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import aiohttp

from lib.harness.processes import LOOPBACK, BenchmarkError, Process, free_port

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


TOKENWAY, SMG, FLOOR = "Tokenway", "SMG", "Floor"
SMG_VERSION = "1.13.0"
_SMG_ENVIRONMENT = Path(__file__).resolve().parents[3] / ".venv-smg"
_PRINT_VERSIONS = """
from importlib.metadata import version
from platform import python_version
print(f"{version('tokenway')} (tokenizers {version('tokenizers')}, Python {python_version()})")
"""


def find_tokenway(path: str | None = None, grpc_transport: str | None = None) -> Router:
    executable = _executable(path or Path(sys.executable).with_name("tokenway"))
    # The interpreter beside the executable sees the packages that the router will load.
    version = _output(executable.resolve().with_name("python"), "-c", _PRINT_VERSIONS)
    if grpc_transport is None:
        return Router(TOKENWAY, (str(executable), "serve"), version)
    command = (str(executable), "serve", "--grpc-transport", grpc_transport)
    return Router(TOKENWAY, command, f"{version} on the {grpc_transport} transport")


def find_smg(path: str | None = None) -> Router:
    executable = _executable(path or _install_smg())
    version = _output(executable, "--version").removeprefix("smg ")
    return Router(SMG, (str(executable), "launch"), version)


def _install_smg() -> Path:
    """In an environment of its own, so that its dependencies do not constrain ours."""
    uv, python = _executable("uv"), _SMG_ENVIRONMENT / "bin" / "python"
    if not python.exists():
        print(f"installing SMG {SMG_VERSION} in {_SMG_ENVIRONMENT}", file=sys.stderr)
        _output(uv, "venv", "--python", sys.executable, _SMG_ENVIRONMENT)
    _output(uv, "pip", "install", "--python", python, f"smg=={SMG_VERSION}")
    return python.with_name("smg")


def _executable(name: str | Path) -> Path:
    if found := shutil.which(name):
        return Path(found).absolute()
    raise BenchmarkError(f"found no executable at {name}")


def _output(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise BenchmarkError(f"cannot run {command[0]}: {error}") from error
    if done.returncode:
        raise BenchmarkError(f"{command[0]} failed:\n{done.stderr.strip()}")
    return done.stdout.strip()
