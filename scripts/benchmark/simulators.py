"""Starts a workload's simulators, all at once."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmark.direct import DirectTarget
from benchmark.direct_http import DirectHttpTarget
from benchmark.load import share_out
from benchmark.processes import free_port
from benchmark.servers import Server, start_simulator
from benchmark.traffic import Workload

_STARTING_AT_ONCE = 4


@dataclass(frozen=True, slots=True)
class Simulators:
    servers: list[Server]
    direct: DirectTarget | DirectHttpTarget
    router_flags: list[str]
    weight_versions: list[str]
    """Where requests are pinned, what each worker's replies can be told by."""


@asynccontextmanager
async def start_simulators(workload: Workload, model: Path) -> AsyncIterator[Simulators]:
    flags = [list(each) for each in workload.workers]
    bootstrap_port = free_port() if workload.layout == "pair" else None
    versions = [f"worker-{n}" for n in range(len(flags))] if workload.layout == "pinned" else []
    for own, version in zip(flags, versions, strict=False):
        own += ["--weight-version", version]
    if bootstrap_port:
        flags[0] += ["--disaggregation-mode", "prefill"]
        flags[0] += ["--disaggregation-bootstrap-port", str(bootstrap_port)]
        flags[1] += ["--disaggregation-mode", "decode"]

    async with AsyncExitStack() as stack:
        started: dict[int, Server] = {}

        async def start(number: int) -> None:
            started[number] = await stack.enter_async_context(start_simulator(model, flags[number]))

        await share_out(range(len(flags)), _STARTING_AT_ONCE, start)
        servers = [started[number] for number in sorted(started)]
        urls = [server.url for server in servers]
        if bootstrap_port:
            router_flags = ["--pd-disaggregation", "--prefill", urls[0], str(bootstrap_port)]
            router_flags += ["--decode", urls[1]]
        else:
            router_flags = ["--worker-urls", *urls]
        if versions:
            router_flags += ["--policy", "consistent_hashing"]
        direct = (
            DirectHttpTarget(servers)
            if urls[0].startswith("http")
            else DirectTarget(servers, model, bootstrap_port)
        )
        async with aclosing(direct):
            yield Simulators(servers, direct, [*router_flags, *workload.router_flags], versions)
