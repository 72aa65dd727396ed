"""Measures one workload. A round sends it straight to the simulators, then to each router."""

import asyncio
import operator
import sys
import time
import traceback
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from lib.benchmark.exchange import Reply, Target, check_same
from lib.benchmark.launching import (
    SETTLE_SECONDS,
    LaunchedRouter,
    Simulators,
    launch,
    start_simulators,
)
from lib.benchmark.load import Load
from lib.benchmark.results import HARNESS, Latency, Row, Trial
from lib.benchmark.traffic import Prompts, Script, Workload
from lib.harness import usage
from lib.harness.processes import BenchmarkError
from lib.harness.servers import FLOOR, TOKENWAY, Router
from lib.harness.usage import profiled


@dataclass(frozen=True, slots=True)
class Setup:
    routers: tuple[Router, ...]
    model: Path
    prompts: Prompts
    rounds: int
    scale: float
    profile: Path | None
    profile_per_row: bool


async def measure(workload: Workload, setup: Setup) -> Row:
    """A failure is written in the row, and costs only the figures of the router that failed."""
    row = Row(workload.name, workload.title, workload.unit, workload.aim, len(workload.workers))
    started = time.perf_counter()
    async with (
        noting_failure(row, HARNESS),
        start_simulators(workload, setup.model) as simulators,
        AsyncExitStack() as stack,
    ):
        contest = _Contest(workload.scaled(setup.scale, setup.scale), setup, simulators, row)
        await contest.play(stack)
    if HARNESS in row.failures:
        row.runs.clear()
    print(f"{row.name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    return row


@asynccontextmanager
async def noting_failure(row: Row, name: str) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        foreseen = isinstance(error, BenchmarkError)
        row.failures[name] = str(error) if foreseen else repr(error)
        row.runs.pop(name, None)
        lines = (traceback.format_exception_only if foreseen else traceback.format_exception)(error)
        print(f"{row.name}, {name}: {''.join(lines)}", end="", file=sys.stderr)


class _Contest:
    """Each router is launched once. In a round all get the same requests, and empty simulators."""

    def __init__(self, workload: Workload, setup: Setup, simulators: Simulators, row: Row) -> None:
        self._workload = workload
        self._setup = setup
        self._simulators = simulators
        self._row = row
        self._prompts = setup.prompts.anew()
        self._warm_up = workload.scaled(*workload.warm_up).script(self._prompts)
        self._stacks: dict[str, AsyncExitStack] = {}

    async def play(self, stack: AsyncExitStack) -> None:
        direct, all_launched = self._simulators.direct, []
        await self._send(direct, self._warm_up)
        for router in (*self._setup.routers, *([_floor()] if self._workload.has_floor else [])):
            self._stacks[router.name] = await stack.enter_async_context(AsyncExitStack())
            async with self._guarded(router.name) as own_stack:
                launched = await launch(router, self._simulators, self._setup.model, own_stack)
                await self._send(launched.target, self._warm_up)
                self._row.runs[router.name] = launched.run
                all_launched.append(launched)

        for number in range(self._setup.rounds):
            if number == 0 or not self._workload.repeats:
                script = self._workload.script(self._prompts)
                expected = await self._send(direct, script)
            for launched in all_launched[:: -1 if number % 2 else 1]:
                if run := self._row.runs.get(launched.name):
                    async with self._guarded(launched.name):
                        run.trials.append(await self._try(launched, script, expected, number))

    @asynccontextmanager
    async def _guarded(self, name: str) -> AsyncIterator[AsyncExitStack]:
        """A router that fails is stopped, so that its requests do not weigh on the others."""
        async with noting_failure(self._row, name), self._stacks[name] as stack:
            yield stack
            kept = stack.pop_all()
        if name in self._row.runs:
            stack.push_async_exit(kept)

    async def _send(self, target: Target, script: Script) -> list[Reply]:
        load = await self._ready(target, script)
        await load.run()
        return load.replies()

    async def _ready(self, target: Target, script: Script) -> Load:
        load = Load(target, script)
        await self._simulators.direct.flush_caches()
        await asyncio.sleep(SETTLE_SECONDS)
        return load

    async def _try(
        self, launched: LaunchedRouter, script: Script, expected: list[Reply], number: int
    ) -> Trial:
        load = await self._ready(launched.target, script)
        profile = self._profile_file() if launched.name == TOKENWAY else None
        is_last = number == self._setup.rounds - 1
        async with profiled(launched.pid, profile) if profile and is_last else nullcontext():
            before, started = self._cpu_seconds(launched), time.perf_counter()
            await load.run()
            wall_seconds = time.perf_counter() - started
            await asyncio.sleep(SETTLE_SECONDS)
            after = self._cpu_seconds(launched)
        router, simulators, clients = map(operator.sub, after, before)

        replies = load.replies()
        for reply, reference in zip(replies, expected, strict=True):
            check_same(reply.content, reference.content)
        flow = self._workload.flow
        count = flow.sessions * flow.turns
        watched = slice(int(count * self._workload.lead_in), count)
        units = {
            "request": count,
            "token": count * flow.output_tokens,
            "prompt token": sum(reply.content.prompt_tokens for reply in replies),
            "byte written": sum(load.reply_sizes()),
        }
        return Trial(
            units=units[self._workload.unit],
            wall_seconds=wall_seconds,
            cpu_seconds=router,
            simulator_cpu_seconds=simulators,
            client_cpu_seconds=clients,
            peak_bytes=usage.peak_resident_bytes(launched.pid),
            largest_reply_bytes=max(load.reply_sizes()),
            latency=Latency.of(replies[watched]),
            direct=Latency.of(expected[watched]),
        )

    def _cpu_seconds(self, launched: LaunchedRouter) -> tuple[float, float, float]:
        """The router's, the simulators' and the clients'."""
        simulators = sum(usage.cpu_seconds(each.process.pid) for each in self._simulators.servers)
        return usage.cpu_seconds(launched.pid), simulators, time.process_time()

    def _profile_file(self) -> Path | None:
        file = self._setup.profile
        if file and self._setup.profile_per_row:
            return file.with_stem(f"{file.stem}-{self._workload.name}")
        return file


def _floor() -> Router:
    return Router(FLOOR, (sys.executable, "-P", str(Path(__file__).with_name("floor.py"))), "")
