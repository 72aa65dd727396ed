"""The figures and the formats that the tables share."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from statistics import median

from benchmark.results import GrowthRows, Row, Run, Trial
from benchmark.routers import SMG, TOKENWAY

ROUTERS = TOKENWAY, SMG
BOTH = " / ".join(ROUTERS)
STREAM_SPREADS = {"first token": "first", "between tokens": "between_tokens"}


def label_of(row: Row | GrowthRows) -> str:
    return f"`{row.name}`: {row.title}"


def for_each_router(row: Row, cell: Callable[[Run], str]) -> list[str]:
    return [cell(row.runs[name]) if name in row.runs else "failed" for name in ROUTERS]


def median_of(run: Run, figure: Callable[[Trial], float]) -> float:
    return median(map(figure, run.trials))


def cpu_ratios(row: Row, over: str, under: str) -> list[float]:
    """Of CPU, round by round, since the machine's speed drifts."""
    if not {over, under} <= row.runs.keys():
        return []
    rounds = zip(row.runs[over].trials, row.runs[under].trials, strict=True)
    return [above.cpu_per_unit / below.cpu_per_unit for above, below in rounds]


def cpu_per_unit(run: Run) -> str:
    seconds = median_of(run, attrgetter("cpu_per_unit"))
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.2f} ms"
    return f"{seconds * 1e6:.1f} µs" if seconds >= 1e-6 else f"{seconds * 1e9:.1f} ns"


def stream_pace(run: Run) -> str:
    gap = median_of(run, attrgetter("latency.between_tokens.mean"))
    return f"{1 / gap:.1f}" if gap else "all at once"


def direct_ms(run: Run, figure: str) -> float:
    return median_of(run, attrgetter(f"direct.{figure}")) * 1e3


def added_ms(run: Run, figure: str) -> float:
    pick = attrgetter(figure)
    return median_of(run, lambda trial: pick(trial.latency) - pick(trial.direct)) * 1e3


def verdict_on(figure: float, aim: float) -> str:
    return f"≤ {aim}, {'met' if figure <= aim else 'missed'}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB"


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def added_cell(figures: Iterable[str], run: Run) -> str:
    return " / ".join(f"{added_ms(run, figure):+z.1f}" for figure in figures)
