"""Starts a workload's simulators, and brings a router to where it can be measured."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lib.benchmark.exchange import Ask, Target
from lib.benchmark.load import share_out
from lib.benchmark.results import Run
from lib.benchmark.targets.apis import API_TARGETS
from lib.benchmark.targets.direct import DirectHttpTarget, DirectTarget
from lib.benchmark.targets.grpc_door import GRPC_DOOR, GrpcDoorTarget
from lib.benchmark.targets.router import FloorTarget, RouterTarget
from lib.benchmark.traffic import Workload
from lib.harness import usage
from lib.harness.processes import free_port
from lib.harness.servers import (
    FLOOR,
    SMG,
    Router,
    Server,
    has_workers,
    start_router,
    start_simulator,
)

_STARTING_AT_ONCE = 4


@dataclass(frozen=True, slots=True)
class Simulators:
    servers: list[Server]
    direct: DirectTarget | DirectHttpTarget
    router_flags: list[str]
    weight_versions: list[str]
    """Where requests are pinned, what each worker's replies can be told by."""
    smg_flags: list[str] | None
    """In place of `router_flags`, where SMG has a worker of its own."""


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
        urls, smg_flags = [server.url for server in servers], None
        if workload.layout == "split":
            smg_flags = ["--worker-urls", urls.pop(), *workload.router_flags]
        if bootstrap_port:
            router_flags = ["--pd-disaggregation", "--prefill", urls[0], str(bootstrap_port)]
            router_flags += ["--decode", urls[1]]
        else:
            router_flags = ["--worker-urls", *urls]
        if versions:
            router_flags += ["--policy", "consistent_hashing"]
        if workload.chat_template:
            router_flags += ["--chat-template", str(workload.chat_template)]
        direct = (
            DirectHttpTarget(over_http)
            if (over_http := [server for server in servers if server.url.startswith("http")])
            else DirectTarget(servers, model, bootstrap_port, workload.chat_template)
        )
        async with aclosing(direct):
            router_flags += workload.router_flags
            yield Simulators(servers, direct, router_flags, versions, smg_flags)


# Lets a router finish what it does after becoming ready, and after a reply's last byte.
SETTLE_SECONDS = 0.05
_GREETING = Ask("Hello", output_tokens=1, stream=True)


@dataclass(frozen=True, slots=True)
class LaunchedRouter:
    name: str
    pid: int
    target: Target
    run: Run


async def rehearse_launches(routers: Sequence[Router], model: Path) -> None:
    """Fills the disk and bytecode caches, so that no timed launch is the first."""
    async with start_simulator(model) as simulator:
        for router in routers:
            async with start_router(router, model, ["--worker-urls", simulator.url]):
                pass


async def launch(
    router: Router, simulators: Simulators, model: Path, stack: AsyncExitStack
) -> LaunchedRouter:
    """`stack` stops it."""
    door_port = free_port() if router.name == GRPC_DOOR else None
    door_flags = ["--grpc-port", str(door_port)] if door_port else []
    flags = (router.name == SMG and simulators.smg_flags) or simulators.router_flags
    starting = start_router(router, model, [*flags, *door_flags])
    server = await stack.enter_async_context(starting)
    pid, port, workers = server.process.pid, server.port, len(simulators.servers)
    if workers > 1 and not simulators.smg_flags:
        await server.process.wait_until(partial(has_workers, server.url, workers))
    await asyncio.sleep(SETTLE_SECONDS)
    idle_bytes = usage.resident_bytes(pid)

    if router.name == FLOOR:
        target: Target = FloorTarget(port, simulators.direct)
    elif door_port:
        target = GrpcDoorTarget(door_port)
    else:
        target = API_TARGETS.get(router.name, RouterTarget)(port)
    stack.push_async_callback(target.aclose)
    target.decode(_GREETING, await target.send(_GREETING, target.encode(_GREETING)))
    if simulators.weight_versions:
        await target.find_routing_keys(simulators.weight_versions)
    usage.reset_peak(pid)
    run = Run(server.ready_seconds, idle_bytes, usage.resident_bytes(pid))
    return LaunchedRouter(router.name, pid, target, run)
