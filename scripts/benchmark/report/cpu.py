"""The tables of the rows that compare CPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

from benchmark.report.cells import (
    BOTH,
    ROUTERS,
    STREAM_SPREADS,
    added_cell,
    cpu_per_unit,
    cpu_ratios,
    direct_ms,
    for_each_router,
    label_of,
    median_of,
    megabytes,
    stream_pace,
    table,
    verdict_on,
)
from benchmark.results import Row, Run
from benchmark.routers import FLOOR, SMG, TOKENWAY


def cpu_tables(rows: Sequence[Row]) -> list[str]:
    header = ["Workload", "CPU per", *ROUTERS, "Ratio (range)", "Aim", f"Peak MB, {BOTH}"]
    cost = table([*header, f"Served a second, {BOTH}"], map(_cost_line, rows))
    latency = table(
        ["Workload", "Latency, p50 / p99 in ms", "No router", *(f"{r} adds" for r in ROUTERS)],
        (line for row in rows for line in _latency_lines(row)),
    )
    launches = {name: [row.runs[name] for row in rows if name in row.runs] for name in ROUTERS}
    startup = table(
        ["Router", "Launch to ready", "Idle memory"],
        (_startup_line(name, runs) for name, runs in launches.items() if runs),
    )
    return [cost, *(_floor_sentence(row) for row in rows if FLOOR in row.runs), latency, startup]


def _cost_line(row: Row) -> list[str]:
    ratio, verdict = "none: see the failures", ""
    if ratios := cpu_ratios(row, TOKENWAY, SMG):
        spread = f" ({min(ratios):.2f}–{max(ratios):.2f})" if len(ratios) > 1 else ""
        ratio = f"**{median(ratios):.2f}**{spread}"
        verdict = verdict_on(median(ratios), row.aim) if row.aim else ""
    return [
        *(label_of(row), row.unit, *for_each_router(row, cpu_per_unit), ratio, verdict),
        " / ".join(for_each_router(row, lambda run: f"{run.trials[-1].peak_bytes / 1e6:.0f}")),
        " / ".join(for_each_router(row, _served)),
    ]


def _served(run: Run) -> str:
    total = f"{median_of(run, lambda trial: trial.units / trial.wall_seconds):,.0f}"
    return (
        f"{total} ({stream_pace(run)} a stream)" if run.trials[0].latency.between_tokens else total
    )


def _floor_sentence(row: Row) -> str:
    multiples = ((name, cpu_ratios(row, name, FLOOR)) for name in ROUTERS)
    return (
        f"The floor on `{row.name}`, a loop that only reads the worker's bytes and writes an "
        f"event, is {cpu_per_unit(row.runs[FLOOR])} a {row.unit}."
    ) + "".join(f" {name} takes {median(each):.2f} times that." for name, each in multiples if each)


def _latency_lines(row: Row) -> Iterator[list[str]]:
    if not row.runs:
        return
    any_run = next(iter(row.runs.values()))
    is_stream = any_run.trials[0].direct.between_tokens
    for label, spread in (STREAM_SPREADS if is_stream else {"whole reply": "first"}).items():
        figures = f"{spread}.p50", f"{spread}.p99"
        direct = " / ".join(f"{direct_ms(any_run, each):.1f}" for each in figures)
        yield [f"`{row.name}`", label, direct, *for_each_router(row, partial(added_cell, figures))]


def _startup_line(name: str, runs: Sequence[Run]) -> list[str]:
    ready_seconds = median(run.ready_seconds for run in runs)
    return [name, f"{ready_seconds:.2f} s", megabytes(median(run.idle_bytes for run in runs))]
