"""Kills, freezes and hangs workers under load, among requests that every worker fails, and compares
each other reply with the fault-free one.
Exits with 1 if Tokenway lost a request or left anything behind."""

import argparse
import sys
from pathlib import Path

from lib.benchmark.traffic import Prompts
from lib.harness.processes import positive, run_or_exit, write_json
from lib.harness.servers import SMG_VERSION, find_smg, find_tokenway
from lib.stress.chaos.fleet import LAYOUTS
from lib.stress.chaos.outcome import Outcome, markdown
from lib.stress.chaos.plan import draw_plan
from lib.stress.chaos.run import run_plan
from tokenway.fleet.hub import DEFAULT_MODEL, locate
from tokenway_pipeline.model.tokenizer import Tokenizer


def main() -> int:
    args = _parse_arguments()
    outcomes = run_or_exit("chaos", _run(args))
    print(f"{args.requests:,} requests for each router, seed {args.seed}.\n\n{markdown(outcomes)}")
    if args.json:
        write_json(args.json, outcomes)
    flawed = [each for each in outcomes if each.router == "Tokenway" and not each.is_flawless]
    for each in flawed:
        print(f"\nThe end of Tokenway's log, {each.layout}:\n{each.log_tail}", file=sys.stderr)
    return 1 if flawed else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    add = parser.add_argument
    add("--requests", type=positive, default=10_000, metavar="N", help="default: %(default)s")
    add(
        "--wave",
        type=positive,
        default=1000,
        metavar="N",
        help="requests for each two faults (default: %(default)s)",
    )
    add("--seed", type=int, default=0, metavar="N", help="for requests and faults (default: 0)")
    add("--only", choices=["tokenway", "smg"], help="default: both")
    add(
        "--layout",
        choices=list(LAYOUTS),
        help="of the workers (default: half the requests on each)",
    )
    add(
        "--tokenize-in-router",
        action="store_true",
        help="use HTTP workers, with this flag of Tokenway's (default: gRPC workers)",
    )
    add("--model-path", default=DEFAULT_MODEL, help="for its tokenizer (default: %(default)s)")
    add("--smg", metavar="PATH", help=f"its executable (default: {SMG_VERSION}, put in .venv-smg)")
    add("--json", type=Path, metavar="FILE", help="also write the figures, and every lost request")
    args = parser.parse_args()
    if args.tokenize_in_router:
        if args.only == "smg":
            parser.error("SMG has no --tokenize-in-router")
        args.only = "tokenway"
    return args


async def _run(args: argparse.Namespace) -> list[Outcome]:
    routers = [] if args.only == "smg" else [find_tokenway()]
    routers += [] if args.only == "tokenway" else [find_smg(args.smg)]
    model = locate(args.model_path)
    prompts = Prompts(Tokenizer.load(model))
    layouts = [args.layout] if args.layout else list(LAYOUTS)
    outcomes = []
    for number, layout in enumerate(layouts):
        requests = len(range(number, args.requests, len(layouts)))
        plan = draw_plan(args.seed, LAYOUTS[layout], requests, args.wave, prompts)
        for router in routers:
            print(f"running {router.name}, {layout}", file=sys.stderr)
            over_http = args.tokenize_in_router
            outcomes.append(await run_plan(router, layout, plan, model, over_http=over_http))
    return outcomes
