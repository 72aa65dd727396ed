"""Measures Tokenway's memory for each open stream, and over many short requests.
Exits with 1 if it misses a target or leaves anything behind."""

import argparse
import asyncio
import resource
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from lib.benchmark.load import share_out
from lib.benchmark.report import megabytes, table
from lib.benchmark.traffic import Prompts
from lib.harness import usage
from lib.harness.processes import BenchmarkError, positive, run_or_exit
from lib.harness.servers import MODEL_NAME, Router, find_tokenway, start_router, start_simulator
from lib.stress.router_client import (
    Resources,
    idle_resources,
    open_session,
    read_resources,
    settled_resources,
)
from tokenway.fleet.hub import DEFAULT_MODEL, locate
from tokenway_pipeline.model.tokenizer import Tokenizer

CHAT_PATH = "/v1/chat/completions"


def chat_body(prompts: Prompts, **fields: object) -> bytes:
    """Every prompt is new, so that a cache with no bound would show."""
    messages = [{"role": "user", "content": prompts.text(200)}]
    return msgspec.json.encode({"model": MODEL_NAME, "messages": messages, **fields})


_WARM_UP_STREAMS = 20
_OPENING_AT_ONCE = 64
_DEADLINE_SECONDS = 240
# Slow enough for one simulator to feed them all.
_SIMULATOR_FLAGS = ("--decode-step-seconds", "5")


@dataclass(frozen=True, slots=True)
class HeldStreams:
    count: int
    idle_bytes: int
    held_bytes: int
    before: Resources
    after: Resources

    @property
    def bytes_each(self) -> float:
        return (self.held_bytes - self.idle_bytes) / self.count


async def hold_streams(router: Router, model: Path, prompts: Prompts, count: int) -> HeldStreams:
    async with (
        start_simulator(model, _SIMULATOR_FLAGS) as simulator,
        start_router(router, model, ["--worker-urls", simulator.url]) as server,
    ):
        async with _opened(server.url, prompts, _WARM_UP_STREAMS):
            pass
        before = await idle_resources(server, [simulator])
        idle_bytes = usage.resident_bytes(server.process.pid)
        async with _opened(server.url, prompts, count) as streams:
            await _await_a_token_on_each(streams)
            held_bytes = usage.resident_bytes(server.process.pid)
            held = await read_resources(server, [simulator])
            if (held.load, held.on_workers) != (count, count):
                raise BenchmarkError(f"{count} streams should be open, but found {held}")
        after = await settled_resources(server, [simulator], before)
    return HeldStreams(count, idle_bytes, held_bytes, before, after)


@asynccontextmanager
async def _opened(
    url: str, prompts: Prompts, count: int
) -> AsyncIterator[list[aiohttp.ClientResponse]]:
    streams: list[aiohttp.ClientResponse] = []

    async def open_one(_: int) -> None:
        body = chat_body(prompts, max_tokens=1000, stream=True, stop=["\n\nUser:"])
        streams.append(response := await http.post(CHAT_PATH, data=body))
        if response.status != 200:
            raise BenchmarkError(f"a stream got {response.status}: {await response.text()}")

    async with open_session(url) as http:
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                await share_out(range(count), _OPENING_AT_ONCE, open_one)
                yield streams
        except (TimeoutError, aiohttp.ClientError) as error:
            raise BenchmarkError(f"with {len(streams)} streams open: {error!r}") from None
        finally:
            for stream in streams:
                stream.close()


async def _await_a_token_on_each(streams: list[aiohttp.ClientResponse]) -> None:
    """Proves that they are all alive at once."""
    for stream in streams:
        stream.content.read_nowait()
    for stream in streams:
        while b'"content"' not in (piece := await stream.content.readany()):
            if not piece:
                raise BenchmarkError("a stream ended while it was held")


_CLIENTS = 32
_READINGS = 10
_PATIENCE_SECONDS = 30


@dataclass(frozen=True, slots=True)
class _Kind:
    fields: dict[str, Any]
    status: int = 200
    hangs_up: bool = False


def _steered(**controls: object) -> dict[str, Any]:
    return {"custom_params": {"simulator": controls}}


_HUNDRED_REQUESTS = (
    *[_Kind({})] * 85,
    *[_Kind({"stream": True})] * 10,
    *[_Kind({"stream": True, **_steered(step_seconds=5)}, hangs_up=True)] * 2,
    _Kind({"temperature": -1}, status=400),
    _Kind(_steered(fault={"kind": "refuse", "code": "INVALID_ARGUMENT"}), status=400),
    # The rest of the reply is too short for the fault, so the resumed request succeeds.
    _Kind({"stream": True, **_steered(fault={"kind": "fail", "after_tokens": 3})}),
)


@dataclass(frozen=True, slots=True)
class Churn:
    readings: list[tuple[int, int]]
    """Requests so far, and resident bytes."""
    before: Resources
    after: Resources

    @property
    def late_growth(self) -> float:
        """Over the second half, as a share. The first half fills the caches."""
        return self.readings[-1][1] / self.readings[len(self.readings) // 2][1] - 1


async def churn(router: Router, model: Path, prompts: Prompts, requests: int) -> Churn:
    async with (
        start_simulator(model) as first,
        start_simulator(model) as second,
        start_router(router, model, ["--worker-urls", first.url, second.url]) as server,
    ):
        async with open_session(server.url) as http:
            await share_out(range(len(_HUNDRED_REQUESTS)), _CLIENTS, partial(_send, http, prompts))
        before = await idle_resources(server, [first, second])
        readings = [(0, usage.resident_bytes(server.process.pid))]
        async with open_session(server.url) as http:
            for start, end in pairwise(requests * n // _READINGS for n in range(_READINGS + 1)):
                await share_out(range(start, end), _CLIENTS, partial(_send, http, prompts))
                readings.append((end, usage.resident_bytes(server.process.pid)))
                print(f"{end:,} requests: {readings[-1][1] / 1e6:.1f} MB", file=sys.stderr)
        return Churn(readings, before, await settled_resources(server, [first, second], before))


async def _send(http: aiohttp.ClientSession, prompts: Prompts, number: int) -> None:
    kind = _HUNDRED_REQUESTS[number % len(_HUNDRED_REQUESTS)]
    body = chat_body(prompts, max_tokens=4, **kind.fields)
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS), http.post(CHAT_PATH, data=body) as response:
            if kind.hangs_up and response.status == kind.status:
                return response.close()
            reply = await response.read()
    except (TimeoutError, aiohttp.ClientError) as error:
        raise BenchmarkError(f"request {number} failed: {error!r}") from None
    if response.status != kind.status or (b'"length"' in reply) != (kind.status == 200):
        raise BenchmarkError(f"{kind} got {response.status}: {reply[-300:]!r}")
    return None


_MOST_BYTES_PER_STREAM = 50_000
_MOST_LATE_GROWTH = 0.02
_SPARE_FILES = 100


def main() -> int:
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    add = parser.add_argument
    add("--streams", type=positive, default=10_000, metavar="N", help="default: %(default)s")
    add("--requests", type=positive, default=200_000, metavar="N", help="default: %(default)s")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if args.streams + _SPARE_FILES > most_files:
        parser.error(f"--streams needs more open files than the hard limit of {most_files}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    held, churned = run_or_exit("soak", _run(args.streams, args.requests))
    readings = ([f"{count:,}", f"{size / 1e6:.1f} MB"] for count, size in churned.readings)
    print(table(["Short requests", "Router's memory"], readings), end="\n\n")
    checks = _checks(held, churned)
    verdicts = ([*cells, "met" if met else "missed"] for *cells, met in checks)
    print(table(["Check", "Measured", "Target", ""], verdicts))
    return 0 if all(met for *_, met in checks) else 1


async def _run(streams: int, requests: int) -> tuple[HeldStreams, Churn]:
    router, model = find_tokenway(), locate(DEFAULT_MODEL)
    prompts = Prompts(Tokenizer.load(model))
    print(f"holding {streams:,} streams", file=sys.stderr)
    held = await hold_streams(router, model, prompts, streams)
    return held, await churn(router, model, prompts, requests)


def _checks(held: HeldStreams, churned: Churn) -> list[tuple[str, str, str, bool]]:
    span = f"{megabytes(held.idle_bytes)} → {megabytes(held.held_bytes)}"
    return [
        (
            f"Memory for each of {held.count:,} open streams",
            f"{held.bytes_each / 1e3:.1f} kB ({span})",
            f"< {_MOST_BYTES_PER_STREAM / 1e3:.0f} kB",
            held.bytes_each < _MOST_BYTES_PER_STREAM,
        ),
        (
            "Growth over the second half of the short requests",
            f"{churned.late_growth:+.1%}",
            f"< {_MOST_LATE_GROWTH:.0%}",
            churned.late_growth < _MOST_LATE_GROWTH,
        ),
        *(
            (
                f"Held after the {name}",
                str(run.after),
                "as when idle",
                not run.after.exceeds(run.before),
            )
            for name, run in (("streams", held), ("short requests", churned))
        ),
    ]
