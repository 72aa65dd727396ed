"""Replays traces live through Tokenway and SMG in turn, each with its default policy."""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import psutil

from lib.harness.processes import positive, run_or_exit
from lib.harness.servers import (
    MODEL_NAME,
    SMG_VERSION,
    Router,
    find_smg,
    find_tokenway,
    has_workers,
    start_router,
    start_simulator,
)
from tokenway.config.options import ConfigError, bounded
from tokenway.fleet.hub import DEFAULT_MODEL, locate
from tokenway_replay.live import replay_live
from tokenway_replay.results import Result, table
from tokenway_replay.settings import ReplaySettings
from tokenway_replay.trace import Record, read_trace

# Both routers' default. SMG takes whole seconds, so the speed-up must divide it.
_LOAD_MONITOR_SECONDS = 10
# Its default, which is shortened with the clock too.
_SMG_WARM_UP_SECONDS = 60
# The first token still comes alone and at once. The rest in few messages spares the CPU.
# These make under a second of wall time: SMG passes over a worker that is silent for three.
_TOKENS_IN_A_MESSAGE = 32


def main() -> int:
    try:
        return run_or_exit("compare_routing", _run(_parse_arguments()))
    except ConfigError as error:
        sys.exit(f"compare_routing: {error}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="compare_routing", description=__doc__)
    add = parser.add_argument
    add("traces", nargs="+", type=Path, metavar="TRACE", help="in the format of Mooncake's traces")
    add("--limit", type=positive, default=2400, help="requests of each (default: 2400)")
    add("--rate", type=bounded(float, 0.001), default=2.0, help="times the trace's (default: 2)")
    add("--speedup", type=int, choices=[1, 2, 5, 10], default=5, help="of the clock (default: 5)")
    add(
        "--hide-throughput",
        action="store_true",
        help="workers report no generation speed, with which SMG routes far worse here",
    )
    add("--tokenway", metavar="PATH", help="its executable (default: this environment's)")
    add("--smg", metavar="PATH", help=f"its executable (default: {SMG_VERSION}, put in .venv-smg)")
    return parser.parse_args()


async def _run(args: argparse.Namespace) -> int:
    settings = ReplaySettings(rate=args.rate, speedup=args.speedup, model=MODEL_NAME)
    traces = {path: read_trace(path, settings.block_size, args.limit) for path in args.traces}
    routers, status = [find_tokenway(args.tokenway), find_smg(args.smg)], 0
    more_flags = ["--hide-throughput"] if args.hide_throughput else []
    print(f"Tokenway {routers[0].version}, SMG {routers[1].version}, clock ×{args.speedup}")
    for path, trace in traces.items():
        print(f"\n{path.name}, {len(trace)} requests", flush=True)
        ours, theirs = [await _replay(router, trace, settings, more_flags) for router in routers]
        print(table([ours, theirs]))
        if ours.errors or theirs.errors:
            status = 1
            continue
        hits = f"{ours.hit_rate / theirs.hit_rate:.2f}" if theirs.hit_rate else "-"
        print(
            f"Tokenway / SMG: mean TTFT {ours.mean / theirs.mean:.2f}, "
            f"p99 {ours.percentile(99) / theirs.percentile(99):.2f}, hit rate {hits}",
            flush=True,
        )
    return status


async def _replay(
    router: Router, trace: Sequence[Record], settings: ReplaySettings, more_flags: list[str]
) -> Result:
    """On workers of its own, so that each router starts with empty caches."""
    model, flags = locate(DEFAULT_MODEL), _worker_flags(trace, settings) + more_flags
    async with AsyncExitStack() as stack:
        workers = [
            await stack.enter_async_context(start_simulator(model, flags))
            for _ in range(settings.workers)
        ]
        interval = str(round(_LOAD_MONITOR_SECONDS / settings.speedup))
        flags = ["--load-monitor-interval", interval, "--worker-urls", *(w.url for w in workers)]
        if router.name == "SMG":
            flags += ["--worker-warmup-secs", str(round(_SMG_WARM_UP_SECONDS / settings.speedup))]
        server = await stack.enter_async_context(start_router(router, model, flags))
        await server.process.wait_until(partial(has_workers, server.url, len(workers)))
        # So that the router has a load report from each.
        await asyncio.sleep(int(interval) + 1)
        psutil.cpu_percent()
        result = await replay_live(trace, server.url, settings, {})
        print(f"{router.name}: the machine's CPUs were {psutil.cpu_percent():.0f}% busy")
    if result.errors:
        print(f"{router.name}: {len(result.errors)} requests failed; one: {result.errors[0]}")
    result.name, result.workers = router.name, settings.workers
    return result


def _worker_flags(trace: Sequence[Record], settings: ReplaySettings) -> list[str]:
    """The workers of the simulated replay, on the faster clock."""
    longest = max(record.input_length + record.output_length for record in trace)
    flags = {
        "--prefill-tokens-per-second": settings.prefill_tokens_per_second * settings.speedup,
        "--decode-step-seconds": settings.decode_step_seconds / settings.speedup,
        "--decode-seconds-per-request": settings.decode_seconds_per_request / settings.speedup,
        "--page-size": settings.block_size,
        "--max-total-tokens": settings.cache_tokens,
        "--context-length": longest + 1024,
        "--stream-interval": _TOKENS_IN_A_MESSAGE * settings.speedup,
    }
    return [str(word) for pair in flags.items() for word in pair]
