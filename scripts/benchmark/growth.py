"""Measures Tokenway on the usual size of something, and on ten times that."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmark.measure import Setup, measure
from benchmark.results import GrowthRows
from benchmark.routers import TOKENWAY
from benchmark.traffic import Flow, Workload
from benchmark.workloads import SHORT, STREAMS, chat, chat_stream, context, paced, rollout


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
