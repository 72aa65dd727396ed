"""How tenants share workers, in simulated time."""

import asyncio
import itertools
import random

import pytest

from tests.pipeline.selection.test_cost import in_simulated_time, record
from tokenway.config import RouterConfig
from tokenway.fleet.reports import take_report
from tokenway.server.policies import make_selector
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.fleet import Role
from tokenway_replay.settings import ReplaySettings
from tokenway_replay.simulated import as_job, idle_pool, new_ticket, replay_simulated
from tokenway_replay.trace import Record, request_body

CHAT, BATCH = Tenant("chat", "high"), Tenant("batch", "low")
TENANTS = {"chat": CHAT, "batch": BATCH}


def arrivals(tenant, per_second, seconds, prompt=(1000, 4000), output=20):
    chance = random.Random(tenant)
    ids, time, trace = itertools.count(chance.getrandbits(40)), 0.0, []
    while (time := time + chance.expovariate(per_second)) < seconds:
        length = chance.randint(*prompt)
        blocks = list(itertools.islice(ids, -(-length // 512)))
        trace.append(Record(1000 * time, length, chance.randint(1, 2 * output), blocks, tenant))
    return trace


def replay(traces, tenants, policy="cost", unawaited=("batch",), **shape):
    trace = sorted(itertools.chain(*traces), key=lambda each: each.timestamp)
    return replay_simulated(trace, policy, ReplaySettings(**shape), tenants, unawaited)


@pytest.mark.parametrize(
    ("capacity", "lengths", "shape"),
    [
        (16, {}, {"workers": 4}),
        (8, {"prompt": (500, 1500), "output": 240}, {"workers": 2, "max_running_requests": 32}),
    ],
    ids=["prefill", "batch"],
)
def test_a_flood_of_low_priority_costs_the_high_little_and_the_fleet_less(capacity, lengths, shape):
    chat = arrivals("chat", capacity / 8, 40, output=lengths.get("output", 20))
    batch = arrivals("batch", 2 * capacity, 40, **lengths)
    alone = replay([chat], TENANTS, **shape)
    unordered = replay([chat, batch], {}, unawaited=TENANTS, **shape)
    ordered = replay([chat, batch], TENANTS, **shape)
    assert unordered.of_tenant("chat").percentile(99) > 10 * alone.percentile(99)
    assert ordered.of_tenant("chat").percentile(99) < 1.5 * alone.percentile(99)
    assert ordered.throughput > 0.95 * unordered.throughput


def test_a_worker_is_kept_free_of_long_prompts_for_short_ones():
    chat = arrivals("chat", 2, 40, prompt=(500, 1000))
    batch = arrivals("batch", 4, 40, prompt=(30_000, 50_000))
    outcomes = replay([batch, chat], TENANTS, workers=8).of_tenant("chat").outcomes
    # The first ones come before the workers' speed is known.
    assert max(outcome.first_token_seconds for outcome in outcomes[-40:]) < 0.25


@pytest.mark.parametrize("policy", ["cost", "round_robin"])
def test_weights_share_the_fleet_and_the_lowest_does_not_starve(policy):
    tenants = {"one": Tenant("one"), "three": Tenant("three", weight=3), "batch": BATCH}
    traces = [arrivals(name, 8, 30) for name in tenants]
    result = replay(traces, tenants, policy, tenants, workers=2)
    one, three, batch = (result.of_tenant(name).throughput / result.throughput for name in tenants)
    assert three / one == pytest.approx(3, rel=0.15)
    assert 0.02 < batch < 0.08


class Fleet:
    def __init__(self, workers, policy="cost", **shape):
        self.pool = idle_pool(workers, 100_000, **shape)
        self.selector = make_selector(RouterConfig(policy=policy), asyncio.get_running_loop())
        self._names = itertools.count()

    async def send(self, tenant, tokens=100, key=None, failed=None):
        """Gives the placement's task, after time enough for a prefill."""
        job = as_job(request_body(record(next(self._names), tokens), 512), self.pool)
        job = replace(job, routing_key=key)
        selecting = self.selector.select(job, new_ticket(tenant), failed or {})
        task = asyncio.create_task(selecting)
        await asyncio.sleep(10)
        return task


@in_simulated_time
async def test_a_low_tenant_leaves_some_of_the_memory_that_the_worker_reports():
    fleet = Fleet(1)
    running = [await fleet.send(BATCH, 10_000) for _ in range(4)]
    load = {"num_running_reqs": 4, "num_used_tokens": 76_000}
    take_report(fleet.pool.workers[0], [load], 4, 40.0)
    low, high = await fleet.send(BATCH, 10_000), await fleet.send(CHAT, 10_000)
    assert (low.done(), high.done()) == (False, True)
    for task in running[:2]:
        task.result().__exit__()
    await low


@in_simulated_time
async def test_a_pair_waits_for_a_place_on_a_decode_worker():
    fleet = Fleet(2, max_running=1)
    prefill, decode = fleet.pool.workers
    prefill.role, decode.role = Role.PREFILL, Role.DECODE
    first, second = await fleet.send(BATCH), await fleet.send(BATCH)
    assert not second.done()
    first.result().__exit__()
    assert (await second).workers == (prefill, decode)


@in_simulated_time
async def test_a_retry_goes_before_its_tenants_backlog():
    fleet = Fleet(1, max_running=1)
    first, new = await fleet.send(BATCH), await fleet.send(BATCH)
    retry = await fleet.send(BATCH, failed={fleet.pool.workers[0]: 1})
    first.result().__exit__()
    await asyncio.sleep(1)
    assert (retry.done(), new.done()) == (True, False)


@in_simulated_time
async def test_a_routing_key_waits_for_its_own_worker_until_that_one_leaves():
    fleet = Fleet(2, "manual", max_running=1)
    [own] = (await (await fleet.send(BATCH, key="a"))).workers
    gone, second = await fleet.send(BATCH, key="a"), await fleet.send(BATCH, key="a")
    assert (second.done(), fleet.selector.held, own.requests) == (False, 2, 3)
    gone.cancel()
    fleet.pool.set_workers([worker for worker in fleet.pool.workers if worker is not own])
    assert (await second).workers != (own,)
    assert (fleet.selector.held, own.requests) == (0, 1)
