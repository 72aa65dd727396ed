"""Loads a router that has a core to itself: how many streams it carries, and what it delays."""

import asyncio
import gc
import os
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from lib.benchmark.exchange import Ask, Content, Recording, check_same
from lib.benchmark.load import together
from lib.benchmark.measure import Setup, noting_failure
from lib.benchmark.paced_worker import PROMPT_TOKENS, PacedWorker, output_messages
from lib.benchmark.results import LoadStep, Row, Saturation, Spread
from lib.benchmark.targets.router import RouterTarget
from lib.benchmark.workloads import STREAMS
from lib.harness import usage
from lib.harness.processes import LOOPBACK, BenchmarkError
from lib.harness.servers import TOKENWAY, Router, has_workers, start_router, start_simulator
from tokenway.backends.address import Endpoint
from tokenway.backends.transports.http2.transport import Http2Transport
from tokenway_pipeline.model.tokenizer import Tokenizer

SATURATION = "saturation"
TOKENS_PER_SECOND = 40
_STEP_SECONDS = 1 / TOKENS_PER_SECOND
_WORKERS = 8
_CORES = sorted(os.sched_getaffinity(0))  # The first runs the workers and the clients.
_FIRST_STREAMS, _GROWTH, _PRECISION = 300, 1.5, 1.04
# A router that slows every stream a little would keep its gaps short, and fall ever further behind.
_MOST_SECONDS_BEHIND = 0.25
_REPLIES_READ = 50
_LIGHT_SHARE = 1 / 3


async def measure_saturation(setup: Setup, processes: Sequence[int]) -> Saturation:
    """Tokenway runs once for each number of `processes`, with as many cores."""
    title = f"chat streams of {STREAMS.flow.output_tokens} tokens from {_WORKERS} workers"
    result = Saturation(Row(SATURATION, title, "token", 1.5, _WORKERS))
    ours, *peers = setup.routers
    entrants = [(_with_processes(ours, count), count) for count in processes]
    async with _paced_fleet(setup) as fleet, AsyncExitStack() as stack:
        searches = []
        for router, cores in (*entrants, *((peer, 1) for peer in peers)):
            async with noting_failure(result.row, router.name):
                searches.append(await _Search.start(router, cores, fleet, setup, stack))
        # The routers take turns, since the machine's speed drifts.
        for _ in range(setup.rounds):
            for search in searches:
                async with noting_failure(result.row, search.name):
                    result.limits.setdefault(search.name, []).append(await search.find_limit())
        if TOKENWAY in result.limits:
            streams = await searches[0].streams_for(_LIGHT_SHARE, result.limits[TOKENWAY][-1])
            for _ in range(setup.rounds):
                for search in (each for each in searches if each.name not in result.row.failures):
                    result.light.setdefault(search.name, []).append(await search.offer(streams))
    return result


def _with_processes(router: Router, count: int) -> Router:
    if count == 1:
        return router
    command = (*router.command, "--processes", str(count))
    return replace(router, name=f"{router.name}, {count} processes", command=command)


@dataclass(frozen=True, slots=True)
class _Fleet:
    workers: list[PacedWorker]
    urls: list[str]
    reply: Content


@asynccontextmanager
async def _paced_fleet(setup: Setup) -> AsyncIterator[_Fleet]:
    tokenizer, loop = Tokenizer.load(setup.model), asyncio.get_running_loop()
    count = STREAMS.scaled(1, setup.scale).flow.output_tokens
    ids = tokenizer.encode(setup.prompts.anew().text(20 * count), add_special_tokens=False)[:count]
    reply = Content(PROMPT_TOKENS, count, "length", tokenizer.decode(ids, skip_special_tokens=True))
    async with start_simulator(setup.model) as simulator, AsyncExitStack() as stack:
        transport = Http2Transport(Endpoint(LOOPBACK, simulator.port))
        stack.push_async_callback(transport.close)
        os.sched_setaffinity(0, _CORES[:1])
        stack.callback(os.sched_setaffinity, 0, _CORES)
        workers, urls = [PacedWorker(transport, output_messages(ids)) for _ in range(_WORKERS)], []
        for number, worker in enumerate(workers):
            server = await loop.create_server(worker.connection, LOOPBACK, 0)
            stack.callback(server.close)
            urls.append(f"grpc://{LOOPBACK}:{server.sockets[0].getsockname()[1]}")
            first_at = loop.time() + number * _STEP_SECONDS / _WORKERS
            stack.callback(loop.create_task(worker.keep_stepping(first_at, _STEP_SECONDS)).cancel)
        yield _Fleet(workers, urls, reply)


@dataclass(slots=True)
class _Search:
    name: str
    pid: int
    target: RouterTarget
    fleet: _Fleet
    ask: Callable[[], Ask]
    guess: int = _FIRST_STREAMS
    growth: float = _GROWTH

    @classmethod
    async def start(
        cls, router: Router, cores: int, fleet: _Fleet, setup: Setup, stack: AsyncExitStack
    ) -> "_Search":
        """The router gets the last cores. If it takes them all, it shares one with the load."""
        pinned = ("taskset", "--cpu-list", ",".join(map(str, _CORES[-cores:])), *router.command)
        flags = ["--policy", "round_robin", "--worker-urls", *fleet.urls]
        starting = start_router(replace(router, command=pinned), setup.model, flags)
        server = await stack.enter_async_context(starting)
        await server.process.wait_until(partial(has_workers, server.url, _WORKERS))
        target = RouterTarget(server.port)
        stack.push_async_callback(target.aclose)
        ask = partial(STREAMS.flow.ask, setup.prompts.anew(), fleet.reply.completion_tokens)
        search = cls(router.name, server.process.pid, target, fleet, ask)
        await search.offer(_FIRST_STREAMS // 10)
        return search

    async def find_limit(self) -> LoadStep:
        """The most streams that it carried. A later search starts from there."""
        carried, too_many = None, None
        streams = self.guess
        while not (carried and too_many and too_many <= carried.streams * _PRECISION + 1):
            step = await self.offer(streams)
            is_carried = step.gaps.p99 < 2 * _STEP_SECONDS and step.behind < _MOST_SECONDS_BEHIND
            carried, too_many = (step, too_many) if is_carried else (carried, streams)
            if carried and too_many:
                streams = round((carried.streams * too_many) ** 0.5)
            elif not (streams := int(streams * self.growth ** (1 if carried else -1))):
                raise BenchmarkError("it did not carry one stream")
        self.guess, self.growth = carried.streams, _PRECISION**2
        return carried

    async def streams_for(self, share: float, start: LoadStep) -> int:
        """So many take about this share of its core. A token costs more on an idle core."""
        step = start
        for _ in range(3):
            step = await self.offer(max(1, round(step.streams * share / step.router_share)))
        return step.streams

    async def offer(self, streams: int) -> LoadStep:
        """Streams arrive evenly for twice their length. Only the second half is measured."""
        seconds = self.fleet.reply.completion_tokens * _STEP_SECONDS
        asks = [self.ask() for _ in range(2 * streams)]
        requests = [self.target.encode(ask) for ask in asks]
        recordings: dict[int, Recording] = {}
        marks: list[tuple[float, float, float]] = []

        async def send(number: int) -> None:
            recordings[number] = await self.target.send(asks[number], requests[number])

        async def arrive(group: asyncio.TaskGroup) -> None:
            began = time.perf_counter()
            for number in range(len(asks) + 1):
                await asyncio.sleep(began + number * seconds / streams - time.perf_counter())
                if number in (streams, len(asks)):
                    now = time.perf_counter()
                    marks.append((now, usage.cpu_seconds(self.pid), time.process_time()))
                if number < len(asks):
                    group.create_task(send(number))

        async def run() -> None:
            async with asyncio.timeout(10 * seconds + 30), asyncio.TaskGroup() as group:
                await arrive(group)

        gc.disable()  # A collection in this process would show as the router's latency.
        try:
            await together(run())
        finally:
            gc.enable()
        for number in range(0, len(asks), max(1, len(asks) // _REPLIES_READ)):
            content = self.target.decode(asks[number], recordings[number]).content
            check_same(replace(content, prompt_tokens=PROMPT_TOKENS), self.fleet.reply)
        step = _summarize(streams, seconds, list(recordings.values()), *marks)
        print(f"{self.name}: {step}", file=sys.stderr)
        return step


def _summarize(
    streams: int,
    seconds: float,
    recordings: list[Recording],
    before: tuple[float, float, float],
    after: tuple[float, float, float],
) -> LoadStep:
    """A gap is the time between two reads that bring text, so merged tokens add no gaps of 0."""
    (began, *cpu_before), (ended, *cpu_after) = before, after
    gaps, firsts, lengths, reads = [], [], [], 0
    for recording in recordings:
        if not recording.body.startswith(b"HTTP/1.1 200") or b"[DONE]" not in recording.body[-64:]:
            raise BenchmarkError(f"a stream failed: {recording.body[-300:]!r}")
        start = recording.sent_at
        times = [at for at, piece in recording.pieces if _has_text(piece)]
        measured = [b - a for a, b in pairwise(times) if began <= start + b < ended]
        gaps += measured
        reads += len(measured)
        lengths.append(times[-1])
        if start >= began:
            firsts.append(times[0])
    router, load = ((b - a) / (ended - began) for a, b in zip(cpu_before, cpu_after, strict=True))
    return LoadStep(
        streams=streams,
        gaps=Spread.of(gaps),
        first_token=Spread.of(firsts),
        behind=float(np.percentile(lengths, 99)) - seconds,
        tokens_per_read=streams * TOKENS_PER_SECOND * (ended - began) / reads,
        router_share=router,
        load_share=load,
    )


def _has_text(piece: bytes) -> bool:
    return piece.count(b'"content":"') > piece.count(b'"content":""')
