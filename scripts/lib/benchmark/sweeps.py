"""Measurements at several sizes: how cost grows with the work, and latency at half capacity."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from lib.benchmark.measure import Setup, measure
from lib.benchmark.results import GrowthRows, Row, TailRow
from lib.benchmark.traffic import Flow, Workload
from lib.benchmark.workloads import SHORT, STREAMS, chat, chat_stream, context, paced, rollout
from lib.harness.servers import TOKENWAY


@dataclass(frozen=True, slots=True)
class Growth:
    name: str
    title: str
    """With a place for the sizes."""
    usual: int
    workload: Callable[[int], Workload]


def _prompts(characters: int) -> Workload:
    # With two workers there is a choice, and so a prefix index.
    flow = Flow(chat(characters), sessions=12, output_tokens=16, clients=4)
    return replace(SHORT, flow=flow, unit="prompt token", workers=(context(262_144),) * 2)


def _deltas(tokens: int) -> Workload:
    flow = Flow(chat_stream(), sessions=4, output_tokens=tokens)
    return replace(STREAMS, flow=flow, workers=(paced(2000),))


def _cumulative(tokens: int) -> Workload:
    flow = Flow(rollout(64, stream=True), sessions=1, output_tokens=tokens)
    return replace(STREAMS, flow=flow, unit="byte written", workers=(paced(1000),))


def _streams(count: int) -> Workload:
    flow = Flow(chat_stream(), sessions=count, output_tokens=12, spacing=1 / count)
    return replace(STREAMS, flow=flow, workers=(paced(4),))


def _workers(count: int) -> Workload:
    return replace(SHORT.scaled(1 / 2, 1), workers=((),) * count)


GROWTHS = (
    Growth("growth-prompt", "chat prompts of {} characters, over 2 workers", 60_000, _prompts),
    Growth("growth-output", "4 chat streams of {} tokens, as deltas", 400, _deltas),
    Growth("growth-streams", "{} chat streams of 12 tokens, 4 tokens/s each", 128, _streams),
    Growth("growth-workers", "the same short chats over {} workers", 2, _workers),
    Growth(
        "growth-cumulative",
        "a cumulative /generate stream of {} tokens with logprobs",
        200,
        _cumulative,
    ),
)


async def measure_growth(growth: Growth, setup: Setup) -> GrowthRows:
    alone = replace(setup, routers=tuple(r for r in setup.routers if r.name == TOKENWAY))
    sizes = growth.usual, 10 * growth.usual
    usual, tenfold = (
        replace(
            growth.workload(size), name=f"{growth.name}-{size}", title=growth.title.format(size)
        )
        for size in sizes
    )
    return GrowthRows(
        growth.name,
        growth.title.format("{:,} → {:,}".format(*sizes)),
        await measure(usual, replace(alone, profile=None)),
        await measure(tenfold, alone),
    )


TAIL, TAIL_MIXED = "tail", "tail-mixed"
TOKENS_PER_SECOND = 40
"""Each stream lasts a second, so as many arrive in a second as are open at once."""

_SECONDS = 4
_PROBING_STREAMS = 96
# Past these shares, tokens wait for the machine or for the simulator, and not for the router.
_MOST_OF_THE_MACHINE = 0.7
_MOST_OF_A_SIMULATOR = 0.7


async def measure_capacity(setup: Setup) -> Row:
    workload = replace(_steady_streams(_PROBING_STREAMS), name="capacity").scaled(3 / 4, 1)
    return await measure(workload, replace(setup, rounds=1, profile=None))


def streams_in_one_core(capacity: Row) -> int:
    per_token = median(trial.cpu_per_unit for trial in capacity.runs[TOKENWAY].trials)
    return round(1 / (per_token * TOKENS_PER_SECOND))


def streams_to_offer(capacity: Row) -> int:
    """Half of one core's capacity, unless the simulator or the machine would give out first."""
    limits = [streams_in_one_core(capacity) / 2]
    cores = len(os.sched_getaffinity(0))
    for trial in (trial for run in capacity.runs.values() for trial in run.trials):
        stream_seconds = trial.units / TOKENS_PER_SECOND
        limits.append(_MOST_OF_THE_MACHINE * cores * stream_seconds / trial.machine_cpu_seconds)
        limits.append(_MOST_OF_A_SIMULATOR * stream_seconds / trial.simulator_cpu_seconds)
    return max(1, round(min(limits)))


async def measure_tail(name: str, streams: int, setup: Setup) -> TailRow:
    workload = _steady_streams(streams) if name == TAIL else _streams_beside_bulk(streams)
    return TailRow(await measure(workload, setup), streams, _SECONDS * setup.scale, setup.scale)


def _steady_streams(count: int) -> Workload:
    return Workload(
        TAIL,
        f"chat streams of {TOKENS_PER_SECOND} tokens in a second, arriving evenly",
        Flow(chat_stream(worker=0), count * _SECONDS, TOKENS_PER_SECOND, spacing=1 / count),
        unit="token",
        workers=(paced(TOKENS_PER_SECOND),),
        warm_up=(1 / 8, 1 / 2),
        lead_in=1 / _SECONDS,
    )


def _streams_beside_bulk(count: int) -> Workload:
    """The bulk has a worker of its own, so that only the router can hold the streams up."""
    plain = _steady_streams(count)
    return replace(
        plain,
        name=TAIL_MIXED,
        title="the same, while each second 3 prompts of 60,000 characters and 2 rollouts of "
        "16,384 tokens with logprobs go to a second worker",
        beside=(
            Flow(chat(60_000, worker=1), 3 * _SECONDS, 16, spacing=1 / 3),
            Flow(rollout(4096, worker=1), 2 * _SECONDS, 16_384, spacing=1 / 2),
        ),
        workers=(*plain.workers, context(32_768)),
        layout="pinned",
    )
