"""The `tokenway replay` command. Its machinery is imported only when it runs."""

import argparse
import dataclasses
import sys
from importlib.util import find_spec
from pathlib import Path

from tokenway.config.options import ConfigError, add_flags, read_flags
from tokenway_replay.settings import LIVE, SIMULATED, ReplaySettings

_DEFAULT_POLICIES = ["cost", "cache_aware", "round_robin"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help="JSON lines in the format of Mooncake's traces")
    add_flags(parser, ReplaySettings)


def run(args: argparse.Namespace) -> int:
    import asyncio

    from tokenway_replay.live import replay_live
    from tokenway_replay.results import draw, table
    from tokenway_replay.simulated import replay_simulated
    from tokenway_replay.tenants import live_headers, simulated_tenants
    from tokenway_replay.trace import read_trace

    settings = read_flags(args, ReplaySettings)
    _check(settings)
    trace = read_trace(args.trace, settings.block_size, settings.limit)
    if settings.url:
        headers = live_headers(trace, settings.tenants_file)
        results = [asyncio.run(replay_live(trace, url, settings, headers)) for url in settings.url]
    else:
        policies = settings.policy or _DEFAULT_POLICIES
        tenants = simulated_tenants(trace, settings.tenants_file)
        results = [replay_simulated(trace, policy, settings, tenants) for policy in policies]
    print(table(results))
    if settings.plot:
        draw(results, args.trace.name, Path(settings.plot))
    for result in results:
        if result.errors:
            failed = f"{len(result.errors)} of {len(trace)} requests failed"
            print(f"{result.name}: {failed}; the first: {result.errors[0]}", file=sys.stderr)
    return 1 if any(result.errors for result in results) else 0


def _check(settings: ReplaySettings) -> None:
    """Before the replay, which can be long."""
    other_mode, defaults = SIMULATED if settings.url else LIVE, ReplaySettings()
    for field in dataclasses.fields(settings):
        is_given = getattr(settings, field.name) != getattr(defaults, field.name)
        if is_given and field.metadata["group"] == other_mode:
            relation = "does not go with" if settings.url else "needs"
            raise ConfigError(f"--{field.name.replace('_', '-')} {relation} --url")
    for url in settings.url:
        if not url.startswith(("http://", "https://")):
            raise ConfigError(f"--url: {url!r} does not start with http:// or https://")
    if settings.plot:
        file = Path(settings.plot)
        if file.suffix not in (".png", ".svg", ".pdf") or not file.parent.is_dir():
            raise ConfigError("--plot: give a .png, .svg or .pdf file in a folder that exists")
        if not find_spec("matplotlib"):
            raise ConfigError("--plot needs matplotlib: pip install '.[plot]'")
