"""What a run measured. `--json` writes these as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np

from benchmark.exchange import Reply


@dataclass(frozen=True, slots=True)
class Percentiles:
    p50: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        return cls(*np.percentile(seconds, [50, 99]).tolist())


@dataclass(frozen=True, slots=True)
class Latency:
    first: Percentiles
    """To the first token of a stream, or to the end of a whole reply."""
    between_tokens: Percentiles | None

    @classmethod
    def of(cls, replies: Sequence[Reply]) -> Self:
        firsts = [reply.arrivals[0] for reply in replies]
        gaps = [after - before for reply in replies for before, after in pairwise(reply.arrivals)]
        return cls(Percentiles.of(firsts), Percentiles.of(gaps) if gaps else None)


@dataclass(frozen=True, slots=True)
class Trial:
    """One router, from launch to the end of one workload."""

    ready_seconds: float
    idle_bytes: int
    peak_bytes: int
    cpu_seconds_per_unit: float
    units_per_second: float
    latency: Latency


@dataclass(frozen=True, slots=True)
class Round:
    direct: Latency
    tokenway: Trial
    smg: Trial

    @property
    def cpu_ratio(self) -> float:
        return self.tokenway.cpu_seconds_per_unit / self.smg.cpu_seconds_per_unit


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    title: str
    target: float
    unit: str
    units: int
    rounds: list[Round]


@dataclass(frozen=True, slots=True)
class LargeTrial:
    added_bytes: int
    """The router's peak during the large replies, less what it held before them."""
    longest_gap: float
    """Seconds between two tokens of any small stream."""


@dataclass(frozen=True, slots=True)
class LargeRound:
    reply_bytes: int
    direct_gap: float
    tokenway: LargeTrial
    smg: LargeTrial


@dataclass(frozen=True, slots=True)
class Results:
    tokenway_version: str
    smg_version: str
    machine: str
    caveats: list[str]
    rows: list[Row] = field(default_factory=list)
    large_reply: list[LargeRound] = field(default_factory=list)
