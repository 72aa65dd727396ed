"""The `tokenway` command. Each subcommand imports its own machinery, so that all start quickly."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from tokenway.config import RouterConfig
from tokenway.options import ConfigError, add_flags, read_flags
from tokenway.replay import cli as replay_cli
from tokenway.workers import cli as worker_cli


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
    except ConfigError as error:
        print(f"tokenway {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenway", description="A router between clients and LLM engines."
    )
    parser.add_argument("--version", action="version", version=f"tokenway {version('tokenway')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An abbreviation could take another router's flag for one of ours.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    up = command("up", "Serve a model: workers and the router. By default, a small one on the CPU.")
    up.add_argument("--pair", action="store_true", help="run a prefill/decode pair")
    up.add_argument(
        "--engine",
        choices=("embedded", "sglang"),
        default="embedded",
        help="what the workers run (default: embedded)",
    )
    worker_cli.add_engine_flags(up)
    add_flags(up, RouterConfig)
    up.set_defaults(run=_up)

    serve = command("serve", "Run the router.")
    add_flags(serve, RouterConfig)
    serve.set_defaults(run=_serve)

    worker = command("worker", "Run one worker: the embedded model, the simulator or SGLang.")
    worker_cli.add_arguments(worker)
    worker.set_defaults(run=worker_cli.run)

    replay = command("replay", "Replay a trace, to compare policies or to measure a router.")
    replay_cli.add_arguments(replay)
    replay.set_defaults(run=replay_cli.run)

    compat = command(
        "compat-path", "Print the folder that, on PYTHONPATH, answers to sglang_router."
    )
    compat.set_defaults(run=_compat_path)
    return parser


def _compat_path(_: argparse.Namespace) -> int:
    print(Path(__file__).with_name("compat"))
    return 0


def _up(args: argparse.Namespace) -> int:
    from tokenway.up import run_up

    config = read_flags(args, RouterConfig)
    return run_up(config, pair=args.pair, engine=args.engine, engine_flags=args.engine_flags)


def _serve(args: argparse.Namespace) -> int:
    from tokenway.server import run_router

    run_router(read_flags(args, RouterConfig))
    return 0
