"""Stands in for `sglang_router.launch_router`, as RL trainers use it."""

import argparse
import dataclasses
import logging
import sys
from collections.abc import Sequence
from typing import Self

from tokenway.cli import router_parser
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError, add_flags, did_you_mean, option, read_flags
from tokenway.config.sources.parser import SettingsParser

__all__ = ["RouterArgs", "launch_router", "main", "parse_router_args"]

logger = logging.getLogger("tokenway.launch_router")

_PREFIX = "router_"
_ADDRESS = ("host", "port")


@dataclasses.dataclass
class RouterArgs(RouterConfig):
    """Every flag of `tokenway serve`, as a field."""

    config: str | None = option(None, "Settings", "a YAML file of them", metavar="FILE")

    @staticmethod
    def add_cli_args(
        parser: argparse.ArgumentParser,
        use_router_prefix: bool = False,
        exclude_host_port: bool = False,
    ) -> None:
        prefix = _PREFIX if use_router_prefix else ""
        # sglang-router never prefixes the address. A plain --config is left to the trainer.
        add_flags(parser, RouterArgs if prefix else RouterConfig, prefix=prefix, without=_ADDRESS)
        if not exclude_host_port:
            add_flags(parser, RouterArgs, only=_ADDRESS)

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace, use_router_prefix: bool = False) -> Self:
        address = {name: getattr(args, name) for name in _ADDRESS if hasattr(args, name)}
        settings = read_flags(args, cls, prefix=_PREFIX if use_router_prefix else "")
        file = settings.config if use_router_prefix else None
        return dataclasses.replace(settings, **address, config=file)


def launch_router(args: RouterArgs | argparse.Namespace) -> None:
    """Serve until SIGTERM or SIGINT. It uses no multiprocessing, so a daemon can call it.

    The environment, and then the file `args.config`, fill in what `args` leaves at its default.
    """
    parser, defaults, given = _parser(), RouterConfig(), read_flags(args, RouterConfig)
    if isinstance(args, RouterConfig):
        _warn_of_strangers(args)
    settled = {name for name, value in vars(given).items() if value != getattr(defaults, name)}
    # A trainer's own namespace can hold a `config` that is not the router's.
    file = args.config if isinstance(args, RouterArgs) else None
    namespace = argparse.Namespace(**vars(given), config=file)
    parser.complete(namespace, settled | {"config"} if file else settled)
    _run(parser, namespace)


def parse_router_args(argv: Sequence[str]) -> RouterArgs:
    return read_flags(_parser().read_flags_only(argv), RouterArgs)


def main() -> None:
    parser = _parser()
    try:
        _run(parser, parser.read(sys.argv[1:]))
    except ConfigError as error:
        print(f"tokenway: {error}", file=sys.stderr)
        sys.exit(2)


def _parser() -> SettingsParser:
    return router_parser("python -m tokenway.launch_router", "Run the Tokenway router.")


def _run(parser: SettingsParser, namespace: argparse.Namespace) -> None:
    from tokenway.server import run_router

    with parser.naming_origins():
        run_router(read_flags(namespace, RouterConfig), parser.file)


def _warn_of_strangers(args: RouterConfig) -> None:
    known = {field.name for field in dataclasses.fields(args)}
    for name in sorted(vars(args).keys() - known):
        hint = did_you_mean(name, known)
        logger.warning(
            "RouterArgs.%s is not a setting of Tokenway, and has no effect%s", name, hint
        )


if __name__ == "__main__":
    main()
