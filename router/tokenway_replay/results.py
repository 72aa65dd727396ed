"""What a replay measured, as a table and as a plot."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tokenway.config.options import ConfigError


class Outcome(NamedTuple):
    """Its times run from the request's arrival, so they include any wait in the router."""

    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float
    total_seconds: float
    worker: str | None  # None where the router does not say
    tenant: str | None = None
    timely_tokens: int = 0  # its prompt and output, if it ended before the trace's last arrival


@dataclass(slots=True)
class Result:
    name: str
    outcomes: list[Outcome] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    workers: int = 0  # where it is known, so that one which got nothing counts too
    seconds: float = 0.0  # from the first arrival to the last

    def of_tenant(self, tenant: str | None) -> "Result":
        own = [outcome for outcome in self.outcomes if outcome.tenant == tenant]
        return replace(self, name=f"  {tenant or '-'}", outcomes=own)

    @property
    def throughput(self) -> float:
        """In tokens a second, while requests were arriving."""
        return sum(outcome.timely_tokens for outcome in self.outcomes) / (self.seconds or math.inf)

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
    results = [result for result in results if result.outcomes]
    tenants = dict.fromkeys(outcome.tenant for result in results for outcome in result.outcomes)
    if any(tenants):
        names = sorted(tenants, key=lambda name: name or "")
        parts = [part for result in results for part in (result, *map(result.of_tenant, names))]
        rows = [[*head, "tokens/s"]]
        rows += [[*_row(part), f"{part.throughput:,.0f}"] for part in parts if part.outcomes]
    else:
        rows = [head, *map(_row, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for name, *figures in rows
    )


def _row(result: Result) -> list[str]:
    times = [result.mean, *map(result.percentile, (50, 90, 99)), result.whole_reply]
    balance = "-" if result.balance is None else f"{result.balance:.2f}"
    return [result.name, f"{result.hit_rate:.1%}", *(f"{time:.2f} s" for time in times), balance]


def draw(results: Sequence[Result], title: str, file: Path) -> None:
    """Each result's times to first token, beside its hit rate."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    times, hits = figure.subplots(1, 2, width_ratios=(2, 1))
    for row, result in enumerate(result for result in results if result.outcomes):
        name = result.name.replace("$", r"\$")
        times.ecdf(result.first_token_times, label=f"{name}, mean {result.mean:.2f} s")
        bar = hits.barh(name, 100 * result.hit_rate, color=f"C{row}")
        hits.bar_label(bar, fmt="%.1f", padding=2)
    times.set(xscale="log", xlabel="time to first token (s)", ylabel="share of requests")
    times.set_xlim(left=max(times.get_xlim()[0], times.get_xlim()[1] / 10_000))
    times.grid(alpha=0.3)
    times.legend(loc="upper left", fontsize="small")
    hits.set(xlabel="hit rate (%)")
    hits.margins(x=0.2)
    hits.invert_yaxis()
    figure.suptitle(title, parse_math=False)
    try:
        figure.savefig(file, dpi=110)
    except OSError as error:
        raise ConfigError(f"--plot: cannot write {file}: {error.strerror}") from None
