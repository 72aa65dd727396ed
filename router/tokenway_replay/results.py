"""What a replay measured, and its table."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple


class Outcome(NamedTuple):
    """Its times run from the request's arrival, so they include any wait in the router."""

    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float
    total_seconds: float
    worker: str | None  # None where the router does not say


@dataclass(slots=True)
class Result:
    name: str
    outcomes: list[Outcome] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    workers: int = 0  # where it is known, so that one which got nothing counts too

    @property
    def hit_rate(self) -> float:
        cached = sum(outcome.cached_tokens for outcome in self.outcomes)
        return cached / sum(outcome.prompt_tokens for outcome in self.outcomes)

    @property
    def first_token_times(self) -> list[float]:
        return sorted(outcome.first_token_seconds for outcome in self.outcomes)

    @property
    def mean(self) -> float:
        return fmean(self.first_token_times)

    @property
    def whole_reply(self) -> float:
        return fmean(outcome.total_seconds for outcome in self.outcomes)

    def percentile(self, percent: int) -> float:
        return self.first_token_times[math.ceil(len(self.outcomes) * percent / 100) - 1]

    @property
    def balance(self) -> float | None:
        """The busiest worker's requests, over the mean."""
        counts = Counter(outcome.worker for outcome in self.outcomes)
        if None in counts:
            return None
        return max(counts.values()) * max(len(counts), self.workers) / len(self.outcomes)


def table(results: Sequence[Result]) -> str:
    head = ["", "hit rate", "TTFT mean", "p50", "p90", "p99", "whole reply", "balance"]
    rows = [head, *(_row(result) for result in results if result.outcomes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for name, *figures in rows
    )


def _row(result: Result) -> list[str]:
    times = [result.mean, *map(result.percentile, (50, 90, 99)), result.whole_reply]
    balance = "-" if result.balance is None else f"{result.balance:.2f}"
    return [result.name, f"{result.hit_rate:.1%}", *(f"{time:.2f} s" for time in times), balance]
