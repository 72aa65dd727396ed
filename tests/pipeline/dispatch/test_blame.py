"""Whose fault a failure is: the request's, a worker's, or that of one half of a pair."""

import asyncio

import pytest

from tests.support.clusters import control
from tests.support.simulators import Fault, until

FAST = {"policy": "round_robin", "retry_initial_backoff_ms": 1}


def generate(token=5, **params):
    return {"input_ids": [token], "sampling_params": {"max_new_tokens": 2, **params}}


def poison(token=6, **params):
    return generate(token, **control(fault={"kind": "refuse", "code": "INTERNAL"}), **params)


def healths(cluster):
    return [cluster.router.registry.find(worker.url).worker.health for worker in cluster.workers]


@pytest.mark.parametrize(("protocol", "n"), [("grpc", 1), ("grpc", 8), ("http", 1)])
async def test_a_request_counts_once_however_often_it_is_sent(start, layout, protocol, n):
    cluster = await start(layout, count=2, sim={"protocol": protocol}, **FAST)
    for _ in range(3):
        assert (await cluster.post("/generate", poison(n=n))).status in (500, 502)
    assert max(health.failures for health in healths(cluster)) == 1
    assert all(health.routable for health in healths(cluster))
    await cluster.whole("/generate", generate())


async def test_many_bad_requests_leave_the_router_ready_and_serving(start):
    cluster = await start(**FAST)
    for token in range(6, 12):
        await cluster.post("/generate", poison(token))
    assert not healths(cluster)[0].routable
    assert (await cluster.get("/readiness")).status == 200
    for _ in range(2):
        await cluster.whole("/generate", generate())
    assert healths(cluster)[0].routable


async def test_a_worker_that_fails_its_probes_keeps_the_router_ready_while_it_serves(start):
    cluster = await start(health_check_interval_secs=0.02)
    body = generate(max_new_tokens=2000, **control(step_seconds=0.01))
    streaming = asyncio.create_task(cluster.stream("/generate", body))
    await until(lambda: healths(cluster)[0].heard)
    cluster.worker.set_health("unhealthy")
    await until(lambda: not healths(cluster)[0].answers_probes)
    assert (await cluster.get("/readiness")).status == 200
    streaming.cancel()
    await cluster.until_idle()
    assert (await cluster.get("/readiness")).status == 503


@pytest.mark.parametrize("disable_retries", [False, True])
async def test_a_worker_that_fails_what_others_serve_is_ejected(start, disable_retries):
    sims = [{"faults": [Fault("refuse", code="INTERNAL")]}, {}]
    flags = {"disable_retries": disable_retries, "cb_timeout_duration_secs": 60}
    cluster = await start(count=2, sim=sims, **flags, **FAST)
    for _ in range(20):
        await cluster.post("/generate", generate())
    assert [health.routable for health in healths(cluster)] == [False, True]
    assert len(cluster.workers[0].requests) == 5


async def half_dead(start, sim=(), **flags):
    """The first prefill and the second decode worker pass their probes, and do no work."""
    sims = [{"prefill_tokens_per_second": 0.001}, {}, {}, {}]
    sims = [{**each, **dict(sim)} for each in sims]
    cluster = await start("pair", count=2, sim=sims, cb_timeout_duration_secs=60, **FAST, **flags)
    cluster.workers[3].settings.faults = [Fault("hang")]
    return cluster


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_the_sound_pair_is_found_and_the_dead_halves_are_ejected(start, protocol):
    cluster = await half_dead(start, {"protocol": protocol}, first_token_timeout_secs=1)
    await asyncio.gather(*(cluster.stream("/generate", generate(5 + n)) for n in range(20)))
    assert [health.routable for health in healths(cluster)] == [False, True, True, False]


async def test_one_request_alone_finds_the_sound_pair(start):
    cluster = await half_dead(start, first_token_timeout_secs=0.4, retry_max_retries=4)
    await cluster.whole("/generate", generate())
    assert [bool(health.failures) for health in healths(cluster)] == [True, False, False, True]


async def test_a_leg_that_gives_up_on_its_partner_is_not_blamed(start):
    sims = [{"prefill_tokens_per_second": 0.001}, {}, *[{"disaggregation_timeout": 1.2}] * 2]
    cluster = await start("pair", count=2, sim=sims, cb_timeout_duration_secs=60, **FAST)
    await asyncio.gather(*(cluster.whole("/generate", generate(5 + n)) for n in range(20)))
    assert all(health.routable for health in healths(cluster)[1:])
