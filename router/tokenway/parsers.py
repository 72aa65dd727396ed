"""The parsers of the router's and the worker's settings."""

from tokenway.config import RouterConfig
from tokenway.config.sources.environment import ROUTER_PREFIX, WORKER_PREFIX
from tokenway.config.sources.other_routers import find_absence
from tokenway.config.sources.parser import SettingsParser
from tokenway.options import add_flags
from tokenway.workers import cli as worker_cli


def router_parser(prog: str, description: str) -> SettingsParser:
    parser = _router(prog, description)
    parser.neighbour = _worker(prog, description)
    return parser


def worker_parser(prog: str, description: str) -> SettingsParser:
    parser = _worker(prog, description)
    parser.neighbour = _router(prog, description)
    return parser


def _router(prog: str, description: str) -> SettingsParser:
    parser = SettingsParser(prog, description, ROUTER_PREFIX, find_absence)
    add_flags(parser, RouterConfig)
    return parser


def _worker(prog: str, description: str) -> SettingsParser:
    parser = SettingsParser(prog, description, WORKER_PREFIX)
    worker_cli.add_arguments(parser)
    return parser
