"""Measures the CPU, memory and latency of Tokenway and SMG on the same simulated work."""

import argparse
import os
import platform
import re
import resource
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from lib.benchmark.launching import rehearse_launches
from lib.benchmark.measure import Setup, measure
from lib.benchmark.report import markdown
from lib.benchmark.results import MILES, Results
from lib.benchmark.saturation import SATURATION, measure_saturation
from lib.benchmark.sessions import MILES_SESSIONS, OPEN, TURNS, measure_open, measure_turns
from lib.benchmark.sweeps import (
    GROWTHS,
    TAIL,
    TAIL_MIXED,
    measure_capacity,
    measure_growth,
    measure_tail,
    streams_to_offer,
)
from lib.benchmark.traffic import Prompts
from lib.benchmark.workloads import API_WORKLOADS, CPU_WORKLOADS, LARGE_REPLY
from lib.harness.processes import positive, run_or_exit, write_json
from lib.harness.servers import SMG, SMG_VERSION, TOKENWAY, find_smg, find_tokenway
from lib.miles_check.setup import Miles
from tokenway.backends.grpc.channel import TRANSPORTS
from tokenway.config.options import bounded
from tokenway.fleet.hub import DEFAULT_MODEL, locate
from tokenway_pipeline.model.tokenizer import Tokenizer

_GROUPS = {
    "cpu": [workload.name for workload in CPU_WORKLOADS],
    "aims": [workload.name for workload in CPU_WORKLOADS if workload.aim],
    "apis": [workload.name for _, workload in API_WORKLOADS],
    "latency": [LARGE_REPLY.name, TAIL, TAIL_MIXED],
    SATURATION: [SATURATION],
    "growth": [growth.name for growth in GROWTHS],
    "sessions": [TURNS, OPEN],
}
_ROWS = list(dict.fromkeys(name for names in _GROUPS.values() for name in names))
_QUICK_SCALE = 0.1


def main() -> int:
    """Fails if a row has no figure for Tokenway. What a peer cannot do is only reported."""
    args = _parse_arguments()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results = Results(_caveats(args))
    try:
        run_or_exit("bench", _run(args, results))
    finally:
        if results.rows():
            print(markdown(results))
            if args.json:
                write_json(args.json, results)
    return int(any(row.failures.keys() - {SMG, MILES} for row in results.rows()))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=[*_GROUPS, *_ROWS],
        default=[name for name in _ROWS if name not in (*_GROUPS["sessions"], SATURATION)],
        metavar="NAME",
        help=f"groups ({', '.join(_GROUPS)}) or rows ({', '.join(_ROWS)}); "
        "default: all but sessions and saturation",
    )
    add("--rounds", type=positive, metavar="N", help="default: 3, and 1 for growth")
    add("--scale", type=bounded(float, 0.001), metavar="X", help="of requests and their output")
    add("--quick", action="store_true", help=f"a smoke run: --rounds 1 --scale {_QUICK_SCALE}")
    add("--tail-streams", type=positive, metavar="N", help="default: from the measured capacity")
    add(
        "--processes",
        nargs="+",
        type=positive,
        default=[],
        metavar="N",
        help=f"in {SATURATION}, also run Tokenway with so many processes, on as many cores",
    )
    add("--model-path", default=DEFAULT_MODEL, help="for its tokenizer (default: %(default)s)")
    add("--tokenway", metavar="PATH", help="its executable (default: this environment's)")
    add("--smg", metavar="PATH", help=f"its executable (default: {SMG_VERSION}, put in .venv-smg)")
    add(
        "--miles",
        nargs=2,
        type=Path,
        metavar=("CHECKOUT", "ENVIRONMENT"),
        help=f"the peer in {TURNS}, as for scripts/check_miles",
    )
    add(
        "--miles-sessions",
        type=positive,
        default=MILES_SESSIONS,
        metavar="N",
        help="how many of the sessions it gets (default: %(default)s)",
    )
    add("--grpc-transport", choices=list(TRANSPORTS), help="Tokenway's, in place of its default")
    add("--json", type=Path, metavar="FILE", help="also write every round's figures")
    add(
        "--profile",
        type=Path,
        metavar="FILE",
        help="sample Tokenway's last round with py-spy: a flame graph for .svg, "
        "speedscope for .json, else folded stacks; several rows each add their name to it",
    )
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("CPU time and peak memory can be read only on Linux")
    args.only = {row for name in args.only for row in _GROUPS.get(name, [name])}
    if args.miles and TURNS not in args.only:
        parser.error(f"--miles needs --only sessions or --only {TURNS}")
    if args.processes and SATURATION not in args.only:
        parser.error(f"--processes needs --only {SATURATION}")
    args.growth_rounds = args.rounds or 1
    args.rounds = args.rounds or (1 if args.quick else 3)
    args.scale = args.scale or (_QUICK_SCALE if args.quick else 1)
    for file in args.json, args.profile:
        if file and not file.parent.is_dir():
            parser.error(f"{file.parent} is not a folder")
    if args.profile and args.only & {TURNS, OPEN, SATURATION}:
        parser.error("--profile does not cover the rows of sessions, or saturation")
    if args.profile and not shutil.which("py-spy"):
        print("bench: py-spy is not on PATH, so there will be no profile", file=sys.stderr)
        args.profile = None
    return args


async def _run(args: argparse.Namespace, results: Results) -> None:
    ours = find_tokenway(args.tokenway, args.grpc_transport)
    miles = Miles(*args.miles) if args.miles else None
    is_alone = not miles and args.only <= {*_GROUPS["apis"], *_GROUPS["sessions"]}
    routers = (ours,) if is_alone else (ours, find_smg(args.smg))
    results.heading = (
        f"{' and '.join(f'{router.name} {router.version}' for router in routers)}, "
        f"on {_describe_machine()}. "
        f"Rounds: {args.rounds}, and {args.growth_rounds} for growth. Each figure is their median."
    )
    model = locate(args.model_path)
    prompts = Prompts(Tokenizer.load(model))
    several = len(args.only) > 1
    setup = Setup(routers, model, prompts, args.rounds, args.scale, args.profile, several)
    await rehearse_launches(routers, model)

    for workload in CPU_WORKLOADS:
        if workload.name in args.only:
            results.cpu.append(await measure(workload, setup))
    for api, workload in API_WORKLOADS:
        if workload.name in args.only:  # Its twin gets the same requests in this API.
            twins = replace(setup, routers=(ours, replace(ours, name=api)))
            results.apis.append((api, await measure(workload, twins)))
    if LARGE_REPLY.name in args.only:
        results.large_reply = await measure(LARGE_REPLY, setup)
    if tails := [name for name in (TAIL, TAIL_MIXED) if name in args.only]:
        capacity = results.capacity = await measure_capacity(setup)
        for name in tails if TOKENWAY in capacity.runs else ():
            streams = args.tail_streams or streams_to_offer(capacity)
            results.tail.append(await measure_tail(name, streams, setup))
    if SATURATION in args.only:
        results.saturation = await measure_saturation(setup, sorted({1, *args.processes}))
    growth_setup = replace(setup, rounds=args.growth_rounds)
    for growth in GROWTHS:
        if growth.name in args.only:
            results.growth.append(await measure_growth(growth, growth_setup))
    if TURNS in args.only:
        await measure_turns(setup, miles, args.miles_sessions, results.sessions)
    if OPEN in args.only:
        await measure_open(setup, results.sessions)


def _caveats(args: argparse.Namespace) -> list[str]:
    caveats = {
        f"The work was scaled by {args.scale:g}, so the figures do not count.": args.scale != 1,
        "Tokenway ran under a profiler, which disturbs its figures.": args.profile,
        "The rows of sessions have one round.": args.only & {TURNS, OPEN},
    }
    return [text for text, applies in caveats.items() if applies]


def _describe_machine() -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{len(os.sched_getaffinity(0))} cores ({named[1] if named else platform.machine()})"
