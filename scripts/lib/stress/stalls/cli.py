"""Sends each kind of large request to a router that has a memory cap, at a usual size and at ten
times it. Prints the longest stall of the router's event loop, and how far its memory rose."""

import argparse
import asyncio
import re
import signal
import struct
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from io import BytesIO
from itertools import groupby
from pathlib import Path

import aiohttp
import grpc
import msgspec

from lib.benchmark.report import megabytes, table
from lib.harness import usage
from lib.harness.processes import LOOPBACK, BenchmarkError, free_port, positive, run_or_exit
from lib.harness.servers import HTTP_WORKER, TOKENWAY, Router, Server, start_router, start_simulator
from lib.stress.stalls.cases import CASES, CONTEXT_TOKENS, GRPC_GENERATE, Case, Fleet
from tokenway.fleet.hub import DEFAULT_MODEL, locate

_SIMULATOR_FLAGS = (
    *("--context-length", str(CONTEXT_TOKENS), "--hidden-size", "4096"),
    *("--num-layers", "94", "--experts-per-token", "8"),
)
_READER_STALL_SECONDS = 2
_SETTLE_SECONDS = 0.1
_DEADLINE_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Watched:
    server: Server
    grpc_port: int
    stall_file: Path


def main() -> int:
    parser = argparse.ArgumentParser(prog="stalls", description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names match this regex")
    parser.add_argument("--memory-cap-mb", type=positive, default=2048, help="(default: 2048)")
    args = parser.parse_args()
    cases = [case for case in CASES if re.search(args.only, case.name)]
    if not cases:
        parser.error("--only matches no case")
    rows = run_or_exit("stalls", _run(cases, args.memory_cap_mb << 20))
    header = ["Request", "Usual size", "Stall", "Memory", "Stall at 10 times", "Memory at 10 times"]
    print(table(header, rows))
    return 0


async def _run(cases: list[Case], cap: int) -> list[list[str]]:
    rows, model = [], locate(DEFAULT_MODEL)
    for fleet, group in groupby(cases, lambda case: case.fleet):
        async with _start(fleet, model, cap) as router:
            for case in group:
                row = [case.name, f"{case.usual:,} {case.unit}"]
                for size in case.usual, 10 * case.usual:
                    stall, memory = await _measure(case, size, router)
                    row += [f"{stall * 1e3:.0f} ms", megabytes(memory)]
                print(", ".join(row), file=sys.stderr)
                rows.append(row)
    return rows


@asynccontextmanager
async def _start(fleet: Fleet, model: Path, cap: int) -> AsyncIterator[Watched]:
    async with AsyncExitStack() as stack:

        async def worker(*flags: str) -> str:
            starting = start_simulator(model, [*_SIMULATOR_FLAGS, *flags])
            return (await stack.enter_async_context(starting)).url

        if fleet is Fleet.GRPC:
            flags = ["--worker-urls", await worker()]
        elif fleet is Fleet.HTTP_STRICT:
            flags = ["--worker-urls", await worker(*HTTP_WORKER), "--strict-outputs"]
        else:
            port = str(free_port())
            role = (*HTTP_WORKER, "--disaggregation-bootstrap-port", port, "--disaggregation-mode")
            prefill, decode = await worker(*role, "prefill"), await worker(*role, "decode")
            flags = ["--pd-disaggregation", "--prefill", prefill, port, "--decode", decode]
        file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "stall"
        file.write_bytes(bytes(8))
        watched, grpc_port = Path(__file__).with_name("watched.py"), free_port()
        router = Router(TOKENWAY, (sys.executable, str(watched), str(file), str(cap), "serve"), "")
        starting = start_router(router, model, [*flags, "--grpc-port", str(grpc_port)])
        yield Watched(await stack.enter_async_context(starting), grpc_port, file)


async def _measure(case: Case, size: int, router: Watched) -> tuple[float, int]:
    body, process = case.body(size), router.server.process
    data = body if isinstance(body, bytes) else msgspec.json.encode(body)
    process.send_signal(signal.SIGUSR1)
    await asyncio.sleep(_SETTLE_SECONDS)
    usage.reset_peak(process.pid)
    before = usage.resident_bytes(process.pid)
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            await (_call(data, router) if case.path == GRPC_GENERATE else _post(case, data, router))
    except (aiohttp.ClientError, grpc.RpcError, TimeoutError) as error:
        raise BenchmarkError(f"{case.name} at {size:,} {case.unit}: {error!r}") from error
    await asyncio.sleep(_SETTLE_SECONDS)
    [stall] = struct.unpack("d", router.stall_file.read_bytes())
    return stall, max(0, usage.peak_resident_bytes(process.pid) - before)


async def _post(case: Case, data: bytes, router: Watched) -> None:
    async with aiohttp.request("POST", router.server.url + case.path, data=BytesIO(data)) as reply:
        if reply.status != case.status:
            raise BenchmarkError(f"{case.name}: {reply.status} {(await reply.text())[:300]}")
        if case.reader_stalls:
            await asyncio.sleep(_READER_STALL_SECONDS)
            return
        ending = b""
        async for piece in reply.content.iter_any():
            ending = ending[-16:] + piece[-16:]
        if reply.content_type == "text/event-stream" and not ending.endswith(b"[DONE]\n\n"):
            raise BenchmarkError(f"{case.name}: the stream ended with {ending!r}")


async def _call(data: bytes, router: Watched) -> None:
    options = [("grpc.max_receive_message_length", -1)]
    async with grpc.aio.insecure_channel(f"{LOOPBACK}:{router.grpc_port}", options) as channel:
        await channel.unary_unary(GRPC_GENERATE)(data)
