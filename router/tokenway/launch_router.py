"""Stands in for `sglang_router.launch_router`, as RL trainers use it."""

import argparse
import dataclasses
import logging
import sys
from collections.abc import Sequence
from typing import Self

from tokenway.config import RouterConfig
from tokenway.options import ConfigError, add_flags, read_flags

__all__ = ["RouterArgs", "launch_router", "main", "parse_router_args"]

logger = logging.getLogger("tokenway.launch_router")

_PREFIX = "router_"
_ADDRESS = ("host", "port")


@dataclasses.dataclass
class RouterArgs(RouterConfig):
    """Every flag of `tokenway serve`, as a field."""

    @staticmethod
    def add_cli_args(
        parser: argparse.ArgumentParser,
        use_router_prefix: bool = False,
        exclude_host_port: bool = False,
    ) -> None:
        prefix = _PREFIX if use_router_prefix else ""
        # sglang-router never prefixes the address.
        add_flags(parser, RouterArgs, prefix=prefix, without=_ADDRESS)
        if not exclude_host_port:
            add_flags(parser, RouterArgs, only=_ADDRESS)

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace, use_router_prefix: bool = False) -> Self:
        address = {name: getattr(args, name) for name in _ADDRESS if hasattr(args, name)}
        settings = read_flags(args, cls, prefix=_PREFIX if use_router_prefix else "")
        return dataclasses.replace(settings, **address)


def launch_router(args: RouterArgs | argparse.Namespace) -> None:
    """Serve until SIGTERM or SIGINT. It starts no process, so a daemon process can call it."""
    from tokenway.server import run_router

    if isinstance(args, RouterConfig):
        for name in sorted(vars(args).keys() - {field.name for field in dataclasses.fields(args)}):
            logger.warning("RouterArgs.%s is not a setting of Tokenway, and has no effect", name)
    run_router(read_flags(args, RouterConfig))


def parse_router_args(argv: Sequence[str]) -> RouterArgs:
    parser = argparse.ArgumentParser(description="Run the Tokenway router.", allow_abbrev=False)
    RouterArgs.add_cli_args(parser)
    return RouterArgs.from_cli_args(parser.parse_args(argv))


def main() -> None:
    try:
        launch_router(parse_router_args(sys.argv[1:]))
    except ConfigError as error:
        sys.exit(f"tokenway: {error}")


if __name__ == "__main__":
    main()
