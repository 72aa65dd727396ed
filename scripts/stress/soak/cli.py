"""Measures Tokenway's memory for each open stream, and over many short requests.
Exits with 1 if it misses a target or leaves anything behind."""

import argparse
import resource
import sys

from benchmark.command import positive, run_or_exit
from benchmark.prompts import Prompts
from benchmark.report.cells import megabytes, table
from benchmark.routers import find_tokenway

from stress.soak.churn import Churn, churn
from stress.soak.streams import HeldStreams, hold_streams
from tokenway.fleet.hub import DEFAULT_MODEL, locate
from tokenway_pipeline.model.tokenizer import Tokenizer

_MOST_BYTES_PER_STREAM = 50_000
_MOST_LATE_GROWTH = 0.02
_SPARE_FILES = 100


def main() -> int:
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    add = parser.add_argument
    add("--streams", type=positive, default=10_000, metavar="N", help="default: %(default)s")
    add("--requests", type=positive, default=200_000, metavar="N", help="default: %(default)s")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if args.streams + _SPARE_FILES > most_files:
        parser.error(f"--streams needs more open files than the hard limit of {most_files}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    held, churned = run_or_exit("soak", _run(args.streams, args.requests))
    readings = ([f"{count:,}", f"{size / 1e6:.1f} MB"] for count, size in churned.readings)
    print(table(["Short requests", "Router's memory"], readings), end="\n\n")
    checks = _checks(held, churned)
    verdicts = ([*cells, "met" if met else "missed"] for *cells, met in checks)
    print(table(["Check", "Measured", "Target", ""], verdicts))
    return 0 if all(met for *_, met in checks) else 1


async def _run(streams: int, requests: int) -> tuple[HeldStreams, Churn]:
    router, model = find_tokenway(), locate(DEFAULT_MODEL)
    prompts = Prompts(Tokenizer.load(model))
    print(f"holding {streams:,} streams", file=sys.stderr)
    held = await hold_streams(router, model, prompts, streams)
    return held, await churn(router, model, prompts, requests)


def _checks(held: HeldStreams, churned: Churn) -> list[tuple[str, str, str, bool]]:
    span = f"{megabytes(held.idle_bytes)} → {megabytes(held.held_bytes)}"
    return [
        (
            f"Memory for each of {held.count:,} open streams",
            f"{held.bytes_each / 1e3:.1f} kB ({span})",
            f"< {_MOST_BYTES_PER_STREAM / 1e3:.0f} kB",
            held.bytes_each < _MOST_BYTES_PER_STREAM,
        ),
        (
            "Growth over the second half of the short requests",
            f"{churned.late_growth:+.1%}",
            f"< {_MOST_LATE_GROWTH:.0%}",
            churned.late_growth < _MOST_LATE_GROWTH,
        ),
        *(
            (
                f"Held after the {name}",
                str(run.after),
                "as when idle",
                not run.after.exceeds(run.before),
            )
            for name, run in (("streams", held), ("short requests", churned))
        ),
    ]
