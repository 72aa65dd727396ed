"""The `tokenway` command. Each subcommand imports its own machinery, so that all start quickly."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError, add_flags, read_flags
from tokenway.config.sources.other_routers import find_missing_flag
from tokenway.config.sources.parser import SettingsParser
from tokenway.config.sources.raw import ROUTER_PREFIX, WORKER_PREFIX
from tokenway_replay import cli as replay_cli
from tokenway_worker import cli as worker_cli

# These read the environment and a file too, so each has a parser of its own.
_SERVERS = {
    "up": "Serve a model: workers and the router. By default, a small one on the CPU.",
    "serve": "Run the router.",
    "worker": "Run one worker: the embedded model, the simulator or SGLang.",
}


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in _SERVERS:
            parser = _server_parser(command)
            args = parser.read(arguments)
            args.config_file = parser.file
            with parser.naming_origins():
                return int(args.run(args))
        args = _parser().parse_args(argv)
        return int(args.run(args))
    except ConfigError as error:
        print(f"tokenway {command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _server_parser(command: str) -> SettingsParser:
    make_parser = worker_parser if command == "worker" else router_parser
    parser = make_parser(f"tokenway {command}", _SERVERS[command])
    parser.set_defaults(run={"up": _up, "serve": _serve, "worker": worker_cli.run}[command])
    if command == "up":
        parser.add_argument("--pair", action="store_true", help="run a prefill/decode pair")
        parser.add_argument(
            "--engine",
            choices=("embedded", "sglang"),
            default="embedded",
            help="what the workers run (default: embedded)",
        )
        worker_cli.add_engine_flags(parser)
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenway", description="A router between clients and LLM engines."
    )
    parser.add_argument("--version", action="version", version=f"tokenway {version('tokenway')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, summary in _SERVERS.items():
        command(name, summary)

    replay = command("replay", "Replay a trace, to compare policies or to measure a router.")
    replay_cli.add_arguments(replay)
    replay.set_defaults(run=replay_cli.run)

    compat = command(
        "compat-path", "Print the folder that, on PYTHONPATH, answers to sglang_router."
    )
    compat.set_defaults(run=_compat_path)
    return parser


def _compat_path(_: argparse.Namespace) -> int:
    print(Path(__file__).parents[1] / "compat")
    return 0


def _up(args: argparse.Namespace) -> int:
    from tokenway.cli.up import run_up

    config = read_flags(args, RouterConfig)
    return run_up(
        config,
        file=args.config_file,
        pair=args.pair,
        engine=args.engine,
        engine_flags=args.engine_flags,
    )


def _serve(args: argparse.Namespace) -> int:
    from tokenway.server import run_router

    run_router(read_flags(args, RouterConfig), args.config_file)
    return 0


def router_parser(prog: str, description: str) -> SettingsParser:
    parser = _router(prog, description)
    parser.neighbour = _worker(prog, description)
    return parser


def worker_parser(prog: str, description: str) -> SettingsParser:
    parser = _worker(prog, description)
    parser.neighbour = _router(prog, description)
    return parser


def _router(prog: str, description: str) -> SettingsParser:
    parser = SettingsParser(prog, description, ROUTER_PREFIX, find_missing_flag)
    add_flags(parser, RouterConfig)
    return parser


def _worker(prog: str, description: str) -> SettingsParser:
    parser = SettingsParser(prog, description, WORKER_PREFIX)
    worker_cli.add_arguments(parser)
    return parser
