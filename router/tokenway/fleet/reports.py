"""Corrects selection's estimates with what the workers report: their loads and their KV events."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from tokenway.backends.adapter import Adapter, KvEventSource, positive
from tokenway.config import RouterConfig
from tokenway.fleet.member import Member
from tokenway.fleet.registry import Registry
from tokenway_pipeline.base.clock import Clock
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.fleet.kv_events import CacheMirror, KvBatch
from tokenway_pipeline.selection import Selector

_REVIEW_SECONDS = 0.25
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0


@asynccontextmanager
async def follow_reports(
    registry: Registry, selector: Selector, config: RouterConfig
) -> AsyncIterator[None]:
    """Follows a worker only while it is alive, and has a rival or tenants that compete for it."""
    # By adapter, since a worker that comes back as another engine has other things to report.
    followed: dict[Adapter, list[asyncio.Task[None]]] = {}

    def is_worth_following(member: Member) -> bool:
        pool = registry.pools.get(member.pool_name or "")
        alive = member.worker.health.answers_probes
        return (
            alive
            and pool is not None
            and (selector.has_tenants or pool.has_rival(member.targets[0]))
        )

    def follow(member: Member) -> list[asyncio.Task[None]]:
        role, jobs = member.worker.role, []
        if config.load_monitor_interval:
            jobs.append(_poll_loads(member, config.load_monitor_interval, selector.clock))
        if role is not Role.DECODE and selector.policies[role].policy.uses_estimates:
            jobs.append(_follow_kv_events(member))
        return [asyncio.create_task(job) for job in jobs]

    async def review() -> None:
        while True:
            wanted = {m.adapter: m for m in registry.members if is_worth_following(m)}
            for adapter in followed.keys() - wanted:
                for task in followed.pop(adapter):
                    task.cancel()
            for adapter in wanted - followed.keys():
                followed[adapter] = follow(wanted[adapter])
            await asyncio.sleep(_REVIEW_SECONDS)

    reviewing = asyncio.create_task(review())
    try:
        yield
    finally:
        tasks = [reviewing, *(task for own in followed.values() for task in own)]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _poll_loads(member: Member, interval: float, clock: Clock) -> None:
    while True:
        before = {target: target.load - target.reserved for target in member.targets}
        try:
            ranks = await member.adapter.loads()
        except WorkerError:  # An old report is worse than none.
            ranks = []
        for target, load in before.items():
            own = [rank for rank in ranks if target.dp_rank in (None, rank.get("dp_rank"))]
            take_report(target, own, max(load, target.load - target.reserved), clock.time())
        await asyncio.sleep(interval)


def take_report(
    worker: Worker, ranks: Sequence[Mapping[str, Any]], own_requests: int, now: float
) -> None:
    """Only the surplus over the router's own count is kept.

    That count moves with every dispatch, so a worker that reported little is not flooded until
    its next report.
    """

    def total(name: str) -> int:
        return sum(positive(rank.get(name)) or 0 for rank in ranks)

    requests = total("num_running_reqs") + total("num_waiting_reqs")
    worker.other_requests = max(0, requests - own_requests)
    worker.other_tokens = total("num_used_tokens") * worker.other_requests // max(requests, 1)
    used, running = total("num_used_tokens"), total("num_running_reqs")
    if used and running:
        counted = max(1, worker.requests - worker.reserved)
        worker.tokens_beyond_prompt = used / running - worker.kv_tokens / counted
    else:
        worker.tokens_beyond_prompt = None
    if worker.other_requests:
        worker.backlog.reported(total("num_waiting_uncached_tokens"), now)


async def _follow_kv_events(member: Member) -> None:
    if not isinstance(source := member.adapter, KvEventSource):
        return
    # Without --dp-aware the engine chooses the rank, so no one rank describes the worker.
    if len(member.targets) != member.worker.profile.dp_size:
        return
    pause = _FIRST_PAUSE
    mirrors: dict[int, CacheMirror] = {}

    def apply(batch: KvBatch) -> None:
        if 0 <= batch.rank < len(member.targets):
            if batch.rank not in mirrors:
                mirrors[batch.rank] = CacheMirror(member.targets[batch.rank].cache)
            mirrors[batch.rank].apply(batch)

    while await source.follow_kv_events(apply):
        if mirrors:  # Events are being lost now, or the worker has restarted.
            mirrors.clear()
            member.forget_prefixes()
            pause = _FIRST_PAUSE
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
