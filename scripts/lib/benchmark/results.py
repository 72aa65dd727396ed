"""What a run measured. `--json` writes these as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np

from lib.benchmark.exchange import Reply
from lib.benchmark.traffic import Unit

HARNESS = "The benchmark"
MILES = "Miles and SMG"


@dataclass(frozen=True, slots=True)
class Spread:
    p50: float
    p99: float
    mean: float
    longest: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        p50, p99 = np.percentile(seconds, [50, 99]).tolist()
        return cls(p50, p99, float(np.mean(seconds)), max(seconds))


@dataclass(frozen=True, slots=True)
class Latency:
    first: Spread
    """To the first token of a stream, or to the end of a whole reply."""
    between_tokens: Spread | None

    @classmethod
    def of(cls, replies: Sequence[Reply]) -> Self:
        firsts = [reply.arrivals[0] for reply in replies]
        gaps = [after - before for reply in replies for before, after in pairwise(reply.arrivals)]
        return cls(Spread.of(firsts), Spread.of(gaps) if gaps else None)


@dataclass(frozen=True, slots=True)
class Trial:
    """One round of one workload, through one router."""

    units: int
    wall_seconds: float
    cpu_seconds: float
    simulator_cpu_seconds: float
    client_cpu_seconds: float
    peak_bytes: int
    """Since the router's first reply, so later rounds include the earlier ones."""
    largest_reply_bytes: int
    latency: Latency
    direct: Latency
    """Of the same requests with no router."""

    @property
    def cpu_per_unit(self) -> float:
        return self.cpu_seconds / self.units

    @property
    def machine_cpu_seconds(self) -> float:
        return self.cpu_seconds + self.simulator_cpu_seconds + self.client_cpu_seconds


@dataclass(frozen=True, slots=True)
class Run:
    """One router, from its launch through every round of one workload."""

    ready_seconds: float
    idle_bytes: int
    base_bytes: int
    """After one tiny request, which loads what was left for later."""
    trials: list[Trial] = field(default_factory=list)

    @property
    def added_bytes(self) -> int:
        """In the first round, since the others reuse its memory."""
        return self.trials[0].peak_bytes - self.base_bytes


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    title: str
    unit: Unit
    aim: float | None
    workers: int
    runs: dict[str, Run] = field(default_factory=dict)
    """By the router's name. One that failed is in `failures` instead."""
    failures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class GrowthRows:
    name: str
    title: str
    usual: Row
    tenfold: Row


@dataclass(frozen=True, slots=True)
class TailRow:
    row: Row
    streams: int
    arrival_seconds: float
    """From the first stream's start to the last one's, as planned."""
    stream_seconds: float

    def steady_seconds(self, trial: Trial) -> float:
        """Work over this is the load with all the streams open. A backlog lengthens it."""
        return max(self.arrival_seconds, trial.wall_seconds - self.stream_seconds)


@dataclass(frozen=True, slots=True)
class LoadStep:
    """A steady number of open streams, on a router that has its own core."""

    streams: int
    gaps: Spread
    first_token: Spread
    behind: float
    """How many seconds late the streams ended, at the 99th percentile."""
    tokens_per_read: float
    router_share: float
    """Of one core."""
    load_share: float


@dataclass(frozen=True, slots=True)
class Saturation:
    row: Row
    """It holds only the title, the aim and failures."""
    limits: dict[str, list[LoadStep]] = field(default_factory=dict)
    """By the router's name, the most that it carried in each round."""
    light: dict[str, list[LoadStep]] = field(default_factory=dict)
    """Under the load that takes a third of Tokenway's core."""


@dataclass(frozen=True, slots=True)
class SessionTurns:
    sessions: int
    tokens: float
    """In a session at its end, on average."""
    cpu_per_turn: list[float]
    """In seconds, for each program on the way to the worker."""
    peak_bytes: int


@dataclass(frozen=True, slots=True)
class OpenSessions:
    has_rows: bool
    tokens: int
    """In all of them."""
    base_bytes: int
    resident_bytes: int
    peak_bytes: int
    store_bytes: int


@dataclass(slots=True)
class SessionResults:
    """The rows hold only titles and failures."""

    turns_row: Row | None = None
    turns: dict[str, SessionTurns] = field(default_factory=dict)
    open_row: Row | None = None
    open: list[OpenSessions] = field(default_factory=list)


@dataclass(slots=True)
class Results:
    caveats: list[str]
    heading: str = ""
    cpu: list[Row] = field(default_factory=list)
    apis: list[tuple[str, Row]] = field(default_factory=list)
    large_reply: Row | None = None
    capacity: Row | None = None
    tail: list[TailRow] = field(default_factory=list)
    saturation: Saturation | None = None
    growth: list[GrowthRows] = field(default_factory=list)
    sessions: SessionResults = field(default_factory=SessionResults)

    def rows(self) -> list[Row]:
        sizes = (row for each in self.growth for row in (each.usual, each.tenfold))
        tails = (each.row for each in self.tail)
        apis = (row for _, row in self.apis)
        rows = *self.cpu, *apis, self.large_reply, self.capacity, *tails, *sizes
        rows += (self.saturation and self.saturation.row,)
        return [row for row in (*rows, self.sessions.turns_row, self.sessions.open_row) if row]
