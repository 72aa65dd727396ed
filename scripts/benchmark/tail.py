"""Finds one core's capacity in streams, and measures the slowest tokens at half of it."""

import os
from dataclasses import replace
from statistics import median

from benchmark.measure import Setup, measure
from benchmark.results import Row, TailRow
from benchmark.routers import TOKENWAY
from benchmark.traffic import Flow, Workload
from benchmark.workloads import chat, chat_stream, context, paced, rollout

TAIL, TAIL_MIXED = "tail", "tail-mixed"
TOKENS_PER_SECOND = 40
"""Each stream lasts a second, so as many arrive in a second as are open at once."""

_SECONDS = 4
_PROBING_STREAMS = 96
# Past these shares, tokens wait for the machine or for the simulator, and not for the router.
_MOST_OF_THE_MACHINE = 0.7
_MOST_OF_A_SIMULATOR = 0.7


async def measure_capacity(setup: Setup) -> Row:
    workload = replace(_streams(_PROBING_STREAMS), name="capacity").scaled(3 / 4, 1)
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
    workload = _streams(streams) if name == TAIL else _streams_beside_bulk(streams)
    return TailRow(await measure(workload, setup), streams, _SECONDS * setup.scale, setup.scale)


def _streams(count: int) -> Workload:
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
    plain = _streams(count)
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
