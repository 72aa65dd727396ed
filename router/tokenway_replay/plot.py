"""Draws each result's times to first token beside its hit rate."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from tokenway.config.options import ConfigError
from tokenway_replay.results import Result


def draw(results: Sequence[Result], title: str, file: Path) -> None:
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
