"""Writes results as Markdown. Each figure is the median over the rounds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from statistics import median

from lib.benchmark.results import (
    MILES,
    GrowthRows,
    LoadStep,
    OpenSessions,
    Results,
    Row,
    Run,
    Saturation,
    SessionTurns,
    TailRow,
    Trial,
)
from lib.benchmark.sweeps import TOKENS_PER_SECOND, streams_in_one_core
from lib.harness.servers import FLOOR, SMG, TOKENWAY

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
    ratio, verdict = _ratio_and_verdict(row, TOKENWAY, SMG)
    return [
        *(label_of(row), row.unit, *for_each_router(row, cpu_per_unit), ratio, verdict),
        " / ".join(for_each_router(row, lambda run: f"{run.trials[-1].peak_bytes / 1e6:.0f}")),
        " / ".join(for_each_router(row, _served)),
    ]


def _ratio_and_verdict(row: Row, over: str, under: str) -> tuple[str, str]:
    if not (ratios := cpu_ratios(row, over, under)):
        return "none: see the failures", ""
    spread = f" ({min(ratios):.2f}–{max(ratios):.2f})" if len(ratios) > 1 else ""
    verdict = verdict_on(median(ratios), row.aim) if row.aim else ""
    return f"**{median(ratios):.2f}**{spread}", verdict


def api_table(rows: Sequence[tuple[str, Row]]) -> str:
    def line(api: str, row: Row) -> list[str]:
        costs = (cpu_per_unit(row.runs[n]) if n in row.runs else "failed" for n in (api, TOKENWAY))
        return [label_of(row), row.unit, *costs, *_ratio_and_verdict(row, api, TOKENWAY)]

    header = ["Tokenway alone", "CPU per", "This way", "The plain row", "Ratio (range)", "Aim"]
    return table(header, (line(*each) for each in rows))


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


# Less than this is the allocator's noise, and would make any ratio.
_LEAST_ADDED_BYTES = 1e6


def growth_table(growths: Sequence[GrowthRows]) -> str:
    header = ["Tokenway alone", "Work", "CPU per", "CPU ÷ work", "Added memory", "Memory ÷ work"]
    return table(header, map(_growth_line, growths))


def _growth_line(growth: GrowthRows) -> list[str]:
    rows = growth.usual, growth.tenfold
    if any(row.failures for row in rows):
        return [label_of(growth), "none: see the failures", *[""] * 4]
    runs = [row.runs[TOKENWAY] for row in rows]

    def grew(figure: Callable[[Run], float]) -> float:
        return figure(runs[1]) / figure(runs[0])

    work = grew(lambda run: median_of(run, attrgetter("units"))) * rows[1].workers / rows[0].workers
    cpu = grew(lambda run: median_of(run, attrgetter("cpu_seconds"))) / work
    memory = grew(lambda run: max(run.added_bytes, _LEAST_ADDED_BYTES)) / work
    return [
        *(label_of(growth), f"×{work:.1f}"),
        f"{rows[0].unit}: {' → '.join(map(cpu_per_unit, runs))}",
        f"**{cpu:.2f}** ({verdict_on(cpu, 1)})",
        " → ".join(f"{run.added_bytes / 1e6:.1f}" for run in runs) + " MB",
        f"**{memory:.2f}** ({verdict_on(memory, 1)})",
    ]


_MOST_REPLY_SIZES = 2
# If both routers need this much longer than planned, the queue is the machine's.
_MOST_SLOWNESS = 1.1
_SLACK_MS = {"first": 5, "between_tokens": 0}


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
        f"stream's start included. At {TOKENS_PER_SECOND} tokens/s each, half of a core "
        f"would carry {streams / 2:.0f} streams, which is the most that the next rows offer."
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
            slack = _SLACK_MS[spread]
            verdict = f"≤ SMG's + {slack}, {'met' if ours <= theirs + slack else 'missed'}"
        added = for_each_router(row, partial(added_cell, [figure]))
        yield [f"`{row.name}`", label, f"{direct_ms(runs[0], figure):.1f}", *added, verdict]


def saturation_tables(result: Saturation) -> list[str]:
    def cells(steps: Sequence[LoadStep], *figures: str, times: float = 1) -> list[str]:
        return [f"{median(map(attrgetter(each), steps)) * times:.2f}" for each in figures]

    def limit_line(name: str, steps: Sequence[LoadStep]) -> list[str]:
        counts, ratio, verdict = [step.streams for step in steps], "", ""
        if name != SMG and (theirs := result.limits.get(SMG)):
            multiple = median(a / b.streams for a, b in zip(counts, theirs, strict=False))
            ratio = f"**{multiple:.2f}**"
            if name == TOKENWAY and (aim := result.row.aim):
                verdict = f"≥ {aim}, {'met' if multiple >= aim else 'missed'}"
        streams = f"{median(counts):,.0f} ({min(counts):,}–{max(counts):,})"
        loads = cells(steps, "tokens_per_read", "router_share", "load_share")
        return [name, streams, ratio, verdict, *loads]

    def light_line(name: str, steps: Sequence[LoadStep]) -> list[str]:
        delays = cells(steps, "first_token.p50", "first_token.p99", "gaps.p99", times=1e3)
        return [name, str(steps[0].streams), *cells(steps, "router_share"), *delays]

    limits = ["Streams carried (range)", "Over SMG", "Aim", "Tokens in a read", "Router's cores"]
    light = ["Streams", "Router's cores", "First token, p50 in ms", "p99", "Between tokens, p99"]
    return [
        table(
            [label_of(result.row), *limits, "Load's cores"],
            (limit_line(*each) for each in result.limits.items() if each[1]),
        ),
        table(["Lightly loaded", *light], (light_line(*each) for each in result.light.items())),
    ]


def session_turns_table(row: Row, sides: Mapping[str, SessionTurns]) -> str:
    def line(name: str, side: SessionTurns) -> list[str]:
        cpu = " + ".join(f"{seconds * 1e3:.2f}" for seconds in side.cpu_per_turn)
        ratio, verdict = "", ""
        if name == TOKENWAY and MILES in sides and row.aim:
            share = sum(side.cpu_per_turn) / sum(sides[MILES].cpu_per_turn)
            ratio, verdict = f"**{share:.2f}**", verdict_on(share, row.aim)
        count, ours = side.sessions, sides[TOKENWAY].sessions
        sessions = str(count) if count == ours else f"the first {count} of those {ours}"
        cells = sessions, f"{side.tokens:,.0f}", f"{cpu} ms", ratio, verdict
        return [label_of(row), name, *cells, megabytes(side.peak_bytes)]

    header = [
        "Workload",
        "Through",
        "Sessions",
        "Tokens at the end",
        "CPU per turn",
        "Ratio",
        "Aim",
    ]
    return table([*header, "Peak memory"], (line(*each) for each in sides.items()))


def open_sessions_table(row: Row, runs: Sequence[OpenSessions]) -> str:
    def line(run: OpenSessions) -> list[str]:
        sizes = run.base_bytes, run.resident_bytes, run.peak_bytes, run.store_bytes
        rows = "48 layers × 8" if run.has_rows else "none"
        per_token = f"{run.store_bytes / run.tokens:.1f}"
        return [label_of(row), rows, f"{run.tokens:,}", *map(megabytes, sizes), per_token]

    header = ["Workload", "Expert rows", "Tokens in all", "Memory before", "Memory after", "Peak"]
    return table([*header, "Store", "Store's bytes per token"], map(line, runs))


def markdown(results: Results) -> str:
    parts = [results.heading, *results.caveats]
    if results.cpu:
        parts += cpu_tables(results.cpu)
    if results.apis:
        parts.append(api_table(results.apis))
    if results.large_reply:
        parts.append(large_reply_table(results.large_reply))
    if results.capacity and TOKENWAY in results.capacity.runs:
        parts.append(capacity_sentence(results.capacity))
    if results.tail:
        parts += tail_tables(results.tail)
    if results.saturation:
        parts += saturation_tables(results.saturation)
    if results.growth:
        parts.append(growth_table(results.growth))
    sessions = results.sessions
    if sessions.turns_row and sessions.turns:
        parts.append(session_turns_table(sessions.turns_row, sessions.turns))
    if sessions.open_row and sessions.open:
        parts.append(open_sessions_table(sessions.open_row, sessions.open))
    failures = (
        f"- `{row.name}`: {name} failed: `{' '.join(reason.replace('`', '').split())}`"
        for row in results.rows()
        for name, reason in row.failures.items()
    )
    return "\n\n".join(filter(None, [*parts, "\n".join(failures)]))
