"""Draws the requests and the faults from a seed, so that each router meets the same ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from random import Random
from typing import get_args

from benchmark.prompts import Prompts

from stress.chaos.fleet import Fault, Role
from stress.chaos.mix import Case, draw_case

_REQUESTS_PER_CASE = 20
_FEWEST_CASES = 60
_HANG_UP_SHARE = 0.05


@dataclass(frozen=True, slots=True)
class Strike:
    worker: int
    fault: Fault


@dataclass(frozen=True, slots=True)
class Step:
    """One request, and the fault that comes as it is sent."""

    case: int
    hang_up_after: float | None
    strike: Strike | None


@dataclass(frozen=True, slots=True)
class Plan:
    roles: Sequence[Role]
    cases: list[Case]
    waves: list[list[Step]]
    """Each starts with every worker healthy, and spares at least one of each role."""


def draw_plan(
    seed: int, roles: Sequence[Role], requests: int, wave_size: int, prompts: Prompts
) -> Plan:
    draw = Random(seed)
    case_count = max(_FEWEST_CASES, requests // _REQUESTS_PER_CASE)
    cases = [draw_case(draw, prompts) for _ in range(case_count)]
    faults = cycle(get_args(Fault))  # In turn, so that a short run has every kind.
    waves = []
    for start in range(0, requests, wave_size):
        size = min(wave_size, requests - start)
        victims = list(_draw_victims(draw, roles))
        moments = draw.sample(range(size // 5, size // 2), min(len(victims), size // 2 - size // 5))
        strikes = {at: Strike(who, next(faults)) for at, who in zip(moments, victims, strict=False)}
        waves.append(
            [
                Step(draw.randrange(case_count), _draw_hang_up(draw), strikes.get(at))
                for at in range(size)
            ]
        )
    return Plan(roles, cases, waves)


def _draw_victims(draw: Random, roles: Sequence[Role]) -> Iterator[int]:
    for role in dict.fromkeys(roles):
        peers = [number for number, each in enumerate(roles) if each == role]
        yield from draw.sample(peers, len(peers) - 1)


def _draw_hang_up(draw: Random) -> float | None:
    return draw.uniform(0, 0.2) if draw.random() < _HANG_UP_SHARE else None
