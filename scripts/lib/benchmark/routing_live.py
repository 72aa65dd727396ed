"""Replays traces live through Tokenway and SMG in turn, each with its default policy.

With --tenants, it sends a chat tenant beside a flood of low priority.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from msgspec.structs import replace

from lib.benchmark import tenant_load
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
from tokenway_replay.tenants import live_headers
from tokenway_replay.trace import Record, read_trace

# Both routers' default. SMG takes whole seconds, so the speed-up must divide it.
_LOAD_MONITOR_SECONDS = 10
# Its default, which is shortened with the clock too.
_SMG_WARM_UP_SECONDS = 60
# The first token still comes alone and at once. The rest in few messages spares the CPU.
# These make under a second of wall time: SMG passes over a worker that is silent for three.
_TOKENS_IN_A_MESSAGE = 32
# The chat's part of the capacity, and the workers' batch, from which SMG counts its slots.
_CHAT_SHARE, _MAX_RUNNING = 0.25, 64
# A short run has no time for the usual load reports and warm-up, so both are this much quicker.
_SHORT_RUN_SPEEDUP = 10
# The flood begins first, so that the chat does not meet the burst that fills empty slots.
_FLOOD_LEAD_SECONDS = 6
_SMG_CLASSES = {"chat": "interactive", "batch": "bulk"}
_FOR_TRACES, _FOR_TENANTS = ("traces", "limit", "rate", "speedup"), ("seconds", "smg_batch_slots")


def main() -> int:
    try:
        args = _parse_arguments()
        return run_or_exit("compare_routing", (_run_tenants if args.tenants else _run)(args))
    except ConfigError as error:
        sys.exit(f"compare_routing: {error}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="compare_routing", description=__doc__)
    add = parser.add_argument
    add(
        "traces",
        nargs="*",
        default=[],
        type=Path,
        metavar="TRACE",
        help="in the format of Mooncake's traces",
    )
    add("--limit", type=positive, default=2400, help="requests of each (default: 2400)")
    add("--rate", type=bounded(float, 0.001), default=2.0, help="times the trace's (default: 2)")
    add("--speedup", type=int, choices=[1, 2, 5, 10], default=5, help="of the clock (default: 5)")
    add(
        "--hide-throughput",
        action="store_true",
        help="workers report no generation speed, with which SMG routes far worse here",
    )
    add("--tenants", action="store_true", help="compare priorities, on a made-up load")
    add(
        "--seconds",
        type=bounded(int, 2, 120),
        default=24,
        help="of each of its six runs (default: 24)",
    )
    add(
        "--smg-batch-slots",
        type=positive,
        help="requests that SMG lets the batch run at once (default: enough to fill the workers)",
    )
    add("--tokenway", metavar="PATH", help="its executable (default: this environment's)")
    add("--smg", metavar="PATH", help=f"its executable (default: {SMG_VERSION}, put in .venv-smg)")
    args = parser.parse_args()
    for name in _FOR_TRACES if args.tenants else _FOR_TENANTS:
        if getattr(args, name) != parser.get_default(name):
            given = "TRACE" if name == "traces" else f"--{name.replace('_', '-')}"
            parser.error(f"{given} {'does not go with' if args.tenants else 'needs'} --tenants")
    if not args.traces and not args.tenants:
        parser.error("give a TRACE, or --tenants")
    return args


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


async def _run_tenants(args: argparse.Namespace) -> int:
    """For each router: the chat alone, beside the flood without priorities, and with them."""
    settings = ReplaySettings(model=MODEL_NAME, max_running_requests=_MAX_RUNNING)
    chat, batch = (tenant_load.made_up("medium", tenant) for tenant in _SMG_CLASSES)
    capacity = await asyncio.to_thread(tenant_load.capacity, batch, settings)
    chat_rate = _CHAT_SHARE * capacity

    def load(*, flooded: bool) -> list[Record]:
        """With new prompts each time, so that no run finds another's in a cache."""
        lead = _FLOOD_LEAD_SECONDS if flooded else 0
        own = tenant_load.paced(chat, "chat", chat_rate, args.seconds)
        own = [replace(record, timestamp=record.timestamp + 1000 * lead) for record in own]
        if not flooded:
            return own
        flood = tenant_load.paced(batch, "batch", 2 * capacity, lead + args.seconds)
        return tenant_load.merged(own, flood)

    both = load(flooded=True)
    slots = args.smg_batch_slots or _batch_slots(capacity, settings)
    routers, status = [find_tokenway(args.tokenway), find_smg(args.smg)], 0
    print(
        f"Tokenway {routers[0].version}, SMG {routers[1].version} with {slots} slots for the batch"
    )
    flags = _worker_flags(both, settings) + ["--hide-throughput"] * args.hide_throughput
    flags += ["--max-running-requests", str(_MAX_RUNNING)]
    async with _workers(flags, settings) as urls:
        for router in routers:
            with TemporaryDirectory() as folder:
                ordering, headers = _priorities(router, Path(folder), both, slots, settings)
                async with _serving(router, urls, _SHORT_RUN_SPEEDUP, ordering) as url:
                    alone = await replay_live(load(flooded=False), url, settings, headers)
                    psutil.cpu_percent()
                    ordered = await replay_live(
                        load(flooded=True), url, settings, headers, {"batch"}
                    )
                    busy = psutil.cpu_percent()
            async with _serving(router, urls, _SHORT_RUN_SPEEDUP) as url:
                unordered = await replay_live(load(flooded=True), url, settings, {}, _SMG_CLASSES)
            if errors := alone.errors + ordered.errors + unordered.errors:
                print(f"{router.name}: {len(errors)} requests failed; one: {errors[0]}")
                status = 1
                continue
            p99s = [result.of_tenant("chat").percentile(99) for result in (alone, ordered)]
            print(
                f"{router.name}: the chat's p99 TTFT is {p99s[0]:.2f} s alone and {p99s[1]:.2f} s "
                f"beside the flood (×{p99s[1] / p99s[0]:.2f}); {ordered.throughput:,.0f} tokens/s, "
                f"and {unordered.throughput:,.0f} without priorities; CPUs {busy:.0f}% busy",
                flush=True,
            )
    return status


def _batch_slots(capacity: float, settings: ReplaySettings) -> int:
    """Its part of the requests that keep the workers full. More would wait inside them."""
    steps_per_second = capacity / settings.workers * tenant_load.MADE_UP["medium"][2]
    slowing = 1 - steps_per_second * settings.decode_seconds_per_request
    decoding = steps_per_second * settings.decode_step_seconds / slowing
    # One more is being prefilled, and one is ready to follow it.
    return round((1 - _CHAT_SHARE) * settings.workers * (decoding + 2))


def _priorities(
    router: Router, folder: Path, trace: Sequence[Record], slots: int, settings: ReplaySettings
) -> tuple[list[str], dict[str, dict[str, str]]]:
    """The router's flags, and each tenant's headers."""
    file = folder / "priorities.yaml"
    if router.name != "SMG":
        tenants = [{"name": n, "priority": t.priority} for n, t in tenant_load.TENANTS.items()]
        file.write_text(json.dumps(tenants))
        flags = ["--tenants-file", str(file), "--trust-tenant-header"]
        return flags, live_headers(trace, str(file))
    # Nothing is shed, runs out or is promoted within a run, and only the chat has slots reserved.
    patient = {
        "queue_size": len(trace),
        "queue_timeout_secs": 600,
        "starvation_threshold_secs": 600,
    }
    plain = {"reserved_floor": 0, "can_preempt": False, **patient}
    reserved = max(0, settings.workers * _MAX_RUNNING - slots)
    classes = dict.fromkeys(["system", "default", "bulk"], plain)
    classes["interactive"] = plain | {"reserved_floor": reserved, "can_preempt": True}
    file.write_text(json.dumps({"classes": classes}))
    flags = ["--priority-scheduler-enabled", "--priority-scheduler-config", str(file)]
    flags += ["--priority-scheduler-default-max-class", "interactive"]
    return flags, {tenant: {"X-SMG-Priority": name} for tenant, name in _SMG_CLASSES.items()}


async def _replay(
    router: Router, trace: Sequence[Record], settings: ReplaySettings, more_flags: list[str]
) -> Result:
    """On workers of its own, so that each router starts with empty caches."""
    async with (
        _workers(_worker_flags(trace, settings) + more_flags, settings) as urls,
        _serving(router, urls, settings.speedup) as url,
    ):
        psutil.cpu_percent()
        result = await replay_live(trace, url, settings, {})
        print(f"{router.name}: the machine's CPUs were {psutil.cpu_percent():.0f}% busy")
    if result.errors:
        print(f"{router.name}: {len(result.errors)} requests failed; one: {result.errors[0]}")
    result.name, result.workers = router.name, settings.workers
    return result


@asynccontextmanager
async def _workers(flags: list[str], settings: ReplaySettings) -> AsyncIterator[list[str]]:
    async with AsyncExitStack() as stack:
        yield [
            (await stack.enter_async_context(start_simulator(locate(DEFAULT_MODEL), flags))).url
            for _ in range(settings.workers)
        ]


@asynccontextmanager
async def _serving(
    router: Router, urls: list[str], speedup: float, more_flags: Sequence[str] = ()
) -> AsyncIterator[str]:
    interval = round(_LOAD_MONITOR_SECONDS / speedup)
    flags = [*more_flags, "--load-monitor-interval", str(interval), "--worker-urls", *urls]
    if router.name == "SMG":
        flags += ["--worker-warmup-secs", str(round(_SMG_WARM_UP_SECONDS / speedup))]
    async with start_router(router, locate(DEFAULT_MODEL), flags) as server:
        await server.process.wait_until(partial(has_workers, server.url, len(urls)))
        # So that the router has a load report from each.
        await asyncio.sleep(interval + 1)
        yield server.url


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
