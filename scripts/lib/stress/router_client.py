"""HTTP calls to a router, and readings that show what its finished requests leave behind."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from lib.benchmark.exchange import Recording
from lib.benchmark.targets.direct import open_requests
from lib.harness import usage
from lib.harness.processes import BenchmarkError
from lib.harness.servers import Server

_HEADERS = {"Content-Type": "application/json"}


def open_session(url: str) -> aiohttp.ClientSession:
    # Accept-Encoding would invite a router to spend CPU on compression.
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        headers=_HEADERS,
        skip_auto_headers=["Accept-Encoding"],
    )


async def record(
    http: aiohttp.ClientSession, path: str, request: bytes, into: Recording | None = None
) -> Recording:
    recording = into or Recording()
    try:
        async with http.post(path, data=request) as response:
            if response.status != 200:
                raise BenchmarkError(f"{path} gave {response.status}: {await response.text()}")
            async for piece in response.content.iter_any():
                recording.add(piece)
    except aiohttp.ClientError as error:
        raise BenchmarkError(f"{path} failed: {error!r}") from error
    return recording


_POLL_SECONDS = 0.1
_IDLE_READINGS = 5
# Enough for the aborts of 10,000 streams that hang up at once.
_PATIENCE_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Resources:
    load: int
    tasks: int | None
    """None for a router that does not report them."""
    sockets: int
    on_workers: int

    def __str__(self) -> str:
        router = f"load {self.load}, {self.tasks} tasks, {self.sockets} sockets"
        return f"{router}, {self.on_workers} on workers"

    def exceeds(self, idle: "Resources") -> bool:
        pairs = zip(astuple(self), astuple(idle), strict=True)
        return any(now > before for now, before in pairs if now is not None)


async def read_resources(router: Server, simulators: Sequence[Server]) -> Resources:
    sockets = usage.open_sockets(router.process.pid)
    return Resources(
        load=sum(worker["load"] for worker in await list_workers(router)),
        tasks=await read_metric(router, "tokenway_tasks"),
        sockets=sockets,
        on_workers=sum([await _open_requests(each) for each in simulators]),
    )


async def _open_requests(simulator: Server) -> int:
    if not simulator.url.startswith("http"):
        return await open_requests(simulator)
    async with aiohttp.request("GET", f"{simulator.url}/v1/loads") as response:
        ranks = (await response.json())["loads"]
    return sum(rank["num_running_reqs"] + rank["num_waiting_reqs"] for rank in ranks)


async def idle_resources(router: Server, simulators: Sequence[Server]) -> Resources:
    """The least of several readings, since a health probe holds a task for a moment."""
    readings = []
    for _ in range(_IDLE_READINGS):
        await asyncio.sleep(_POLL_SECONDS)
        readings.append(await read_resources(router, simulators))
    tasks = min((each.tasks for each in readings if each.tasks is not None), default=None)
    return Resources(0, tasks, min(each.sockets for each in readings), 0)


async def settled_resources(
    router: Server, simulators: Sequence[Server], idle: Resources
) -> Resources:
    """The first reading that is back at `idle`, or else the last one."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        now = await read_resources(router, simulators)
        if not now.exceeds(idle) or time.monotonic() > deadline:
            return now


async def list_workers(router: Server) -> list[dict[str, Any]]:
    async with aiohttp.request("GET", f"{router.url}/workers") as response:
        return list((await response.json())["workers"])


async def read_metric(router: Server, name: str, **labels: str) -> int | None:
    async with aiohttp.request("GET", str(router.metrics_url)) as response:
        lines = [line for line in (await response.text()).splitlines() if line.startswith(name)]
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name == name and sample.labels == labels:
                return int(sample.value)
    return None
