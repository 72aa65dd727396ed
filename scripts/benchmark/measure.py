"""Measures one workload. A round sends it straight to the simulators, then to each router."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from benchmark import usage
from benchmark.direct import DirectTarget
from benchmark.direct_http import DirectHttpTarget
from benchmark.errors import BenchmarkError
from benchmark.exchange import Reply, Target, check_same
from benchmark.load import Load
from benchmark.profiling import profiled
from benchmark.prompts import Prompts
from benchmark.results import Latency, Round, Row, Trial
from benchmark.servers import Router, Server, start_router, start_simulator
from benchmark.through_router import RouterTarget
from benchmark.workloads import Workload
from tokenway_pipeline.tokenizer import Tokenizer

T = TypeVar("T")

# Lets a router finish what it does after becoming ready, and after a reply's last byte.
_SETTLE_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Setup:
    tokenway: Router
    smg: Router
    model: Path
    rounds: int
    profile: Path | None


async def rehearse_launches(routers: Sequence[Router], model: Path) -> None:
    """Fills the disk and bytecode caches, so that no timed launch is the first."""
    async with start_simulator(model) as simulator:
        for router in routers:
            async with start_router(router, model, ["--worker-urls", simulator.url]):
                pass


async def try_both(
    setup: Setup, row: str, round_number: int, trial: Callable[[Router], Awaitable[T]]
) -> tuple[T, T]:
    """Tokenway's result and SMG's. They take turns at going first."""
    tokenway, smg = setup.tokenway, setup.smg
    results = {}
    for router in (smg, tokenway) if round_number % 2 else (tokenway, smg):
        try:
            results[router] = await trial(router)
        except BenchmarkError as error:
            error.args = (f"{row} through {router.name}: {error}",)
            raise
    return results[tokenway], results[smg]


async def measure(workload: Workload, setup: Setup) -> Row:
    async with AsyncExitStack() as stack:
        simulators = [
            await stack.enter_async_context(start_simulator(setup.model, flags))
            for flags in workload.workers
        ]
        speaks_http = simulators[0].url.startswith("http")
        direct = (
            DirectHttpTarget(simulators) if speaks_http else DirectTarget(simulators, setup.model)
        )
        stack.push_async_callback(direct.aclose)
        contest = _Contest(workload, setup, simulators, direct)
        rounds = [await contest.play_round(number) for number in range(setup.rounds)]
    return Row(
        workload.name, workload.title, workload.target, workload.unit, workload.units, rounds
    )


class _Contest:
    """Every trial sends the same requests, to a new router and to simulators with empty caches."""

    def __init__(
        self,
        workload: Workload,
        setup: Setup,
        simulators: Sequence[Server],
        direct: DirectTarget | DirectHttpTarget,
    ) -> None:
        self._workload = workload
        self._setup = setup
        self._direct = direct
        self._flags = ["--worker-urls", *(each.url for each in simulators), *workload.router_flags]
        prompts = Prompts(Tokenizer.load(setup.model))
        self._warm_up_asks = workload.asks(prompts, workload.warm_up)
        self._asks = workload.asks(prompts, workload.measured)

    async def play_round(self, number: int) -> Round:
        load = await self._warm_up(self._direct)
        await load.run()
        expected = load.replies()

        trial = partial(self._try_router, expected=expected)
        trials = await try_both(self._setup, self._workload.name, number, trial)
        return Round(Latency.of(expected), *trials)

    async def _try_router(self, router: Router, expected: Sequence[Reply]) -> Trial:
        profile = self._setup.profile if router is self._setup.tokenway else None
        async with (
            start_router(router, self._setup.model, self._flags) as server,
            aclosing(RouterTarget(server.url)) as target,
        ):
            pid = server.process.pid
            await asyncio.sleep(_SETTLE_SECONDS)
            idle_bytes = usage.resident_bytes(pid)
            load = await self._warm_up(target)

            async with profiled(pid, profile) if profile else nullcontext():
                cpu_before, started = usage.cpu_seconds(pid), time.perf_counter()
                await load.run()
                wall_seconds = time.perf_counter() - started
                await asyncio.sleep(_SETTLE_SECONDS)
                cpu_seconds = usage.cpu_seconds(pid) - cpu_before

            replies = load.replies()
            for reply, reference in zip(replies, expected, strict=True):
                check_same(reply.content, reference.content)
            return Trial(
                ready_seconds=server.ready_seconds,
                idle_bytes=idle_bytes,
                peak_bytes=usage.peak_resident_bytes(pid),
                cpu_seconds_per_unit=cpu_seconds / self._workload.units,
                units_per_second=self._workload.units / wall_seconds,
                latency=Latency.of(replies),
            )

    async def _warm_up(self, target: Target) -> Load:
        """Returns the load to measure."""
        # Encoded first: an idle gap after the warm-up could let its connections lapse.
        measured = Load(target, self._asks, self._workload.clients)
        warm_up = Load(target, self._warm_up_asks, self._workload.clients)
        await warm_up.run()
        warm_up.replies()
        await self._direct.flush_caches()
        await asyncio.sleep(_SETTLE_SECONDS)
        return measured
