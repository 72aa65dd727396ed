"""The table of how cost grows with the work."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from benchmark.report.cells import cpu_per_unit, label_of, median_of, table, verdict_on
from benchmark.results import GrowthRows, Run
from benchmark.routers import TOKENWAY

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
