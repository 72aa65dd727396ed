"""The tables of what holds tokens up: large replies, and a half-busy core."""

from collections.abc import Iterator, Sequence
from functools import partial

from benchmark.report.cells import (
    BOTH,
    ROUTERS,
    STREAM_SPREADS,
    added_cell,
    added_ms,
    cpu_per_unit,
    direct_ms,
    for_each_router,
    label_of,
    median_of,
    table,
    verdict_on,
)
from benchmark.results import Row, Run, TailRow, Trial
from benchmark.routers import TOKENWAY
from benchmark.tail import TOKENS_PER_SECOND, streams_in_one_core

_MOST_REPLY_SIZES = 2
# If both routers need this much longer than planned, the queue is the machine's.
_MOST_SLOWNESS = 1.1


def large_reply_table(row: Row) -> str:
    def reply_sizes(run: Run) -> float:
        return run.added_bytes / run.trials[0].largest_reply_bytes

    ours = row.runs.get(TOKENWAY)
    memory = for_each_router(row, lambda run: f"{reply_sizes(run):.2f}")
    gaps = for_each_router(row, lambda run: f"{added_ms(run, 'between_tokens.longest'):+z.0f} ms")
    verdict = verdict_on(reply_sizes(ours), _MOST_REPLY_SIZES) if ours else ""
    return table(
        [label_of(row), *ROUTERS, "Aim"],
        [
            ["Peak memory that a reply adds, in reply sizes", *memory, verdict],
            ["Added to the longest gap between tokens", *gaps, ""],
        ],
    )


def capacity_sentence(row: Row) -> str:
    streams = streams_in_one_core(row)
    return (
        f"On {row.title}, Tokenway takes {cpu_per_unit(row.runs[TOKENWAY])} a token, each "
        f"stream's start included. At {TOKENS_PER_SECOND} tokens/s each, one core carries "
        f"{streams} streams, and half of that is {streams / 2:.0f}."
    )


def tail_tables(tails: Sequence[TailRow]) -> list[str]:
    loads = "Tokens/s reached", "Router's share of a core", "Cores busy in all"
    load_header = ["Workload", "Open streams", *(f"{each}, {BOTH}" for each in loads)]
    p99_header = ["Workload", "p99 in ms", "No router", *(f"{r} adds" for r in ROUTERS), "Aim"]
    p99_lines = (line for tail in tails if tail.row.runs for line in _p99_lines(tail))
    return [table(load_header, map(_load_line, tails)), table(p99_header, p99_lines)]


def _load_line(tail: TailRow) -> list[str]:
    def each_second(amount: str, style: str) -> str:
        def rate(trial: Trial) -> float:
            return float(getattr(trial, amount)) / tail.steady_seconds(trial)

        return " / ".join(
            for_each_router(tail.row, lambda run: format(median_of(run, rate), style))
        )

    return [
        *(label_of(tail.row), str(tail.streams), each_second("units", ",.0f")),
        *(each_second("cpu_seconds", ".2f"), each_second("machine_cpu_seconds", ".2f")),
    ]


def _p99_lines(tail: TailRow) -> Iterator[list[str]]:
    row, runs = tail.row, list(tail.row.runs.values())
    slowness = min(median_of(run, tail.steady_seconds) for run in runs) / tail.arrival_seconds
    for label, spread in STREAM_SPREADS.items():
        figure, verdict = f"{spread}.p99", ""
        if slowness > _MOST_SLOWNESS:
            verdict = "no verdict: the machine fell behind"
        elif not row.failures:
            ours, theirs = (added_ms(row.runs[name], figure) for name in ROUTERS)
            verdict = f"≤ SMG's, {'met' if ours <= theirs else 'missed'}"
        added = for_each_router(row, partial(added_cell, [figure]))
        yield [f"`{row.name}`", label, f"{direct_ms(runs[0], figure):.1f}", *added, verdict]
