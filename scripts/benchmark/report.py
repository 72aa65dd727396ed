"""Writes results as Markdown. Each figure is the median over the rounds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from statistics import median
from typing import Any

from benchmark.results import LargeRound, Latency, Percentiles, Results, Round, Row, Trial

_MOST_REPLY_SIZES = 2
_ROUTERS: dict[str, Callable[[Round | LargeRound], Any]] = {
    "Tokenway": attrgetter("tokenway"),
    "SMG": attrgetter("smg"),
}


def markdown(results: Results) -> str:
    rows, large = results.rows, results.large_reply
    count = len(rows[0].rounds if rows else large)
    heading = (
        f"Tokenway {results.tokenway_version} and SMG {results.smg_version}, on {results.machine}. "
        + ("One round." if count == 1 else f"Medians of {count} rounds, with the ratio's range.")
    )
    parts = [heading, *results.caveats]
    if rows:
        parts += _workload_tables(rows)
    if large:
        parts.append(_large_reply_table(large))
    return "\n\n".join(parts)


def _workload_tables(rows: Sequence[Row]) -> list[str]:
    both = " / ".join(_ROUTERS)
    cpu = ["CPU per", *_ROUTERS, "Ratio", "Target"]
    cost = table(
        ["Workload", *cpu, f"Peak memory, {both}", f"Served a second, {both}"],
        map(_cost_line, rows),
    )
    latency = table(
        ["Workload", "Latency, p50 / p99 in ms", "No router", *(f"{r} adds" for r in _ROUTERS)],
        (line for row in rows for line in _latency_lines(row)),
    )
    rounds = [round_ for row in rows for round_ in row.rounds]
    startup = table(
        ["Router", "Launch to ready", "Idle memory"],
        (_startup_line(name, list(map(trial, rounds))) for name, trial in _ROUTERS.items()),
    )
    return [cost, latency, startup]


def _large_reply_table(rounds: Sequence[LargeRound]) -> str:
    size, direct_gap = rounds[0].reply_bytes, median(each.direct_gap for each in rounds)
    memory = [
        median(trial(each).added_bytes for each in rounds) / size for trial in _ROUTERS.values()
    ]
    gaps = [
        median(trial(each).longest_gap - each.direct_gap for each in rounds)
        for trial in _ROUTERS.values()
    ]
    return table(
        [f"`large-reply`: {megabytes(size)} relayed beside small streams", *_ROUTERS, "Target"],
        [
            [
                "Peak memory that a reply adds, in reply sizes",
                *(f"{multiple:.2f}" for multiple in memory),
                _verdict(memory[0], _MOST_REPLY_SIZES),
            ],
            [
                f"Added to the longest token gap ({direct_gap * 1e3:.0f} ms with no router)",
                *(f"{gap * 1e3:+z.0f} ms" for gap in gaps),
                "",
            ],
        ],
    )


def _verdict(figure: float, target: float) -> str:
    return f"≤ {target}, {'met' if figure <= target else 'missed'}"


def _cost_line(row: Row) -> list[str]:
    trials = [list(map(trial, row.rounds)) for trial in _ROUTERS.values()]
    ratios = [round_.cpu_ratio for round_ in row.rounds]
    spread = f" ({min(ratios):.2f}–{max(ratios):.2f})" if len(ratios) > 1 else ""
    return [
        f"`{row.name}`: {row.title}",
        row.unit,
        *(_duration(median(trial.cpu_seconds_per_unit for trial in each)) for each in trials),
        f"**{median(ratios):.2f}**{spread}",
        _verdict(median(ratios), row.target),
        " / ".join(megabytes(median(trial.peak_bytes for trial in each)) for each in trials),
        " / ".join(f"{median(trial.units_per_second for trial in each):,.0f}" for each in trials),
    ]


def _latency_lines(row: Row) -> Iterator[list[str]]:
    if row.rounds[0].direct.between_tokens is None:
        yield _latency_line(row, "whole reply", attrgetter("first"))
    else:
        yield _latency_line(row, "first token", attrgetter("first"))
        yield _latency_line(row, "between tokens", attrgetter("between_tokens"))


def _latency_line(row: Row, label: str, pick: Callable[[Latency], Percentiles]) -> list[str]:
    direct = [pick(round_.direct) for round_ in row.rounds]
    line = [f"`{row.name}`", label, _milliseconds(direct, ".1f")]
    for trial in _ROUTERS.values():
        routed = (pick(trial(round_).latency) for round_ in row.rounds)
        line.append(_milliseconds(list(map(_difference, routed, direct)), "+z.1f"))
    return line


def _startup_line(name: str, trials: Sequence[Trial]) -> list[str]:
    ready_seconds = median(trial.ready_seconds for trial in trials)
    return [name, f"{ready_seconds:.2f} s", megabytes(median(t.idle_bytes for t in trials))]


def _difference(routed: Percentiles, direct: Percentiles) -> Percentiles:
    return Percentiles(routed.p50 - direct.p50, routed.p99 - direct.p99)


def _milliseconds(rounds: Sequence[Percentiles], style: str) -> str:
    p50, p99 = median(each.p50 for each in rounds), median(each.p99 for each in rounds)
    return f"{p50 * 1e3:{style}} / {p99 * 1e3:{style}}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB"


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))
