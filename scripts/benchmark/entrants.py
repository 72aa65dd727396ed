"""Launches a router, and brings it to where it can be measured."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmark import usage
from benchmark.exchange import Ask, Target
from benchmark.results import Run
from benchmark.routers import FLOOR
from benchmark.servers import Router, has_workers, start_router, start_simulator
from benchmark.simulators import Simulators
from benchmark.through_router import FloorTarget, RouterTarget

# Lets a router finish what it does after becoming ready, and after a reply's last byte.
SETTLE_SECONDS = 0.05
_GREETING = Ask("Hello", output_tokens=1, stream=True)


@dataclass(frozen=True, slots=True)
class Entrant:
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
) -> Entrant:
    """`stack` stops it."""
    starting = start_router(router, model, simulators.router_flags)
    server = await stack.enter_async_context(starting)
    pid, port, workers = server.process.pid, server.port, len(simulators.servers)
    if workers > 1:
        await server.process.wait_until(partial(has_workers, server.url, workers))
    await asyncio.sleep(SETTLE_SECONDS)
    idle_bytes = usage.resident_bytes(pid)

    target = FloorTarget(port, simulators.direct) if router.name == FLOOR else RouterTarget(port)
    stack.push_async_callback(target.aclose)
    target.decode(_GREETING, await target.send(_GREETING, target.encode(_GREETING)))
    if simulators.weight_versions:
        await target.find_routing_keys(simulators.weight_versions)
    usage.reset_peak(pid)
    run = Run(server.ready_seconds, idle_bytes, usage.resident_bytes(pid))
    return Entrant(router.name, pid, target, run)
