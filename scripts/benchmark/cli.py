"""Measures the CPU, memory and latency of Tokenway and SMG on the same simulated work."""

import argparse
import os
import platform
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from benchmark.command import positive, run_or_exit, write_json
from benchmark.large_reply import LARGE_REPLY, measure_large_reply
from benchmark.measure import Setup, measure, rehearse_launches
from benchmark.report import markdown
from benchmark.results import Results
from benchmark.routers import SMG_VERSION, find_smg, find_tokenway
from benchmark.workloads import WORKLOADS, Workload
from tokenway.backends.transports.choices import TRANSPORTS
from tokenway.hub import DEFAULT_MODEL, locate


def main() -> int:
    args = _parse_arguments()
    results = run_or_exit("bench", _run(args))
    print(markdown(results))
    if args.json:
        write_json(args.json, results)
    return 0


def _parse_arguments() -> argparse.Namespace:
    names = [*(workload.name for workload in WORKLOADS), LARGE_REPLY]
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--rounds", type=positive, metavar="N", help="default: 3, or 1 with --quick")
    add("--quick", action="store_true", help="a smoke run, too short for its figures to count")
    add("--tokenway", metavar="PATH", help="its executable (default: this environment's)")
    add("--smg", metavar="PATH", help=f"its executable (default: {SMG_VERSION}, put in .venv-smg)")
    add("--grpc-transport", choices=list(TRANSPORTS), help="Tokenway's, in place of its default")
    add("--json", type=Path, metavar="FILE", help="also write every round's figures")
    add(
        "--profile",
        type=Path,
        metavar="FILE",
        help="sample Tokenway's last measured phase with py-spy: a flame graph for .svg, "
        "speedscope for .json, else folded stacks; several workloads each add their name to it",
    )
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("CPU time and peak memory can be read only on Linux")
    if args.rounds is None:
        args.rounds = 1 if args.quick else 3
    for file in args.json, args.profile:
        if file and not file.parent.is_dir():
            parser.error(f"{file.parent} is not a folder")
    if args.profile and not shutil.which("py-spy"):
        print("bench: py-spy is not on PATH, so there will be no profile", file=sys.stderr)
        args.profile = None
    return args


async def _run(args: argparse.Namespace) -> Results:
    tokenway, smg = find_tokenway(args.tokenway, args.grpc_transport), find_smg(args.smg)
    model = locate(DEFAULT_MODEL)
    results = Results(tokenway.version, smg.version, _describe_machine(), _caveats(args))
    await rehearse_launches([tokenway, smg], model)
    for workload in WORKLOADS:
        if workload.name in args.only:
            print(f"measuring {workload.name}", file=sys.stderr)
            setup = Setup(tokenway, smg, model, args.rounds, _profile_file(args, workload))
            amount = workload.warm_up if args.quick else workload.measured
            results.rows.append(await measure(replace(workload, measured=amount), setup))
    if LARGE_REPLY in args.only:
        print(f"measuring {LARGE_REPLY}", file=sys.stderr)
        setup = Setup(tokenway, smg, model, args.rounds, profile=None)
        results.large_reply.extend(await measure_large_reply(setup))
    return results


def _profile_file(args: argparse.Namespace, workload: Workload) -> Path | None:
    file: Path | None = args.profile
    return file.with_stem(f"{file.stem}-{workload.name}") if file and len(args.only) > 1 else file


def _caveats(args: argparse.Namespace) -> list[str]:
    caveats = {
        "A quick run: too short for its figures to count.": args.quick,
        "Tokenway ran under a profiler, which disturbs its figures.": args.profile,
    }
    return [text for text, applies in caveats.items() if applies]


def _describe_machine() -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{len(os.sched_getaffinity(0))} cores ({named[1] if named else platform.machine()})"
