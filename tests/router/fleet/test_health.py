import asyncio
import math

import pytest

from tests.support.clusters import control
from tests.support.simulators import Fault, simulator, until
from tokenway_pipeline.dispatch.confirming import is_confirmed
from tokenway_pipeline.selection.placement import Placement

SHORT = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
EAGER = {"health_check_interval_secs": 0.02, "policy": "round_robin"}


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return request.param


def is_healthy(cluster, worker):
    return cluster.router.registry.find(worker.url).worker.healthy


async def test_probes_take_a_worker_out_and_bring_it_back(start, protocol):
    cluster = await start(count=2, sim={"protocol": protocol}, **EAGER)
    sick, well = cluster.workers
    sick.set_health("unhealthy")
    await until(lambda: not is_healthy(cluster, sick))
    for _ in range(4):
        await cluster.whole("/generate", SHORT)
    assert (sick.tokens_generated, well.tokens_generated) == (0, 4)
    assert (await cluster.get("/workers")).json["workers"][0]["problem"]
    sick.set_health("healthy")
    await until(lambda: is_healthy(cluster, sick))


async def test_probes_can_be_turned_off(start):
    cluster = await start(disable_health_check=True, **EAGER)
    cluster.worker.set_health("unhealthy")
    await asyncio.sleep(0.3)
    assert is_healthy(cluster, cluster.worker)


async def test_a_worker_that_sends_tokens_is_not_dead_for_a_slow_probe(start):
    cluster = await start(health_check_timeout_secs=0.3, health_failure_threshold=2, **EAGER)
    params = {"max_new_tokens": 120, **control(step_seconds=0.01)}
    streaming = asyncio.create_task(
        cluster.stream("/generate", {**SHORT, "sampling_params": params})
    )
    await cluster.worker.until_running()
    cluster.worker.set_health("slow")
    while not streaming.done():
        assert is_healthy(cluster, cluster.worker)
        await asyncio.sleep(0.01)
    await until(lambda: not is_healthy(cluster, cluster.worker))


async def test_a_fleet_that_looks_dead_is_still_tried(start):
    cluster = await start(count=3, **EAGER)
    for looks_dead in (cluster.workers[:2], cluster.workers):
        for worker in looks_dead:
            worker.set_health("unhealthy")
        await until(lambda dead=looks_dead: not any(is_healthy(cluster, worker) for worker in dead))
        before = [worker.tokens_generated for worker in cluster.workers]
        for _ in range(6):
            await cluster.whole("/generate", SHORT)
        assert [w.tokens_generated - n for w, n in zip(cluster.workers, before, strict=True)] == [
            2
        ] * 3
    assert (await cluster.get("/readiness")).status == 503


async def test_failed_requests_eject_for_a_growing_pause_and_a_trial_restores(start):
    flags = {
        "cb_failure_threshold": 2,
        "cb_timeout_duration_secs": 0.2,
        "retry_initial_backoff_ms": 0,
    }
    cluster = await start(count=2, policy="round_robin", **flags)
    flaky, loop = cluster.workers[0], asyncio.get_running_loop()
    flaky.settings.faults = [Fault("refuse", code="INTERNAL")]
    tried_at = []
    while len(tried_at) < 4:
        sent = loop.time()
        await cluster.whole("/generate", SHORT)
        if len(flaky.requests) > len(tried_at):
            tried_at.append((sent, loop.time()))
        assert is_healthy(cluster, flaky) == (len(tried_at) < 2)
    # Lower bounds only, which a slow machine cannot break.
    assert tried_at[2][1] - tried_at[1][0] > 0.19
    assert tried_at[3][1] - tried_at[2][0] > 0.39

    flaky.settings.faults = []
    while not is_healthy(cluster, flaky):
        await cluster.whole("/generate", SHORT)
    assert flaky.tokens_generated == 2


async def test_requests_that_wait_for_one_answer_are_one_trial(start, protocol):
    flags = {"cb_failure_threshold": 1, "cb_timeout_duration_secs": 0.5}
    cluster = await start(sim={"protocol": protocol}, **flags)
    registry = cluster.router.registry
    worker = registry.members[0].worker
    await cluster.worker.stop()
    waiting = [is_confirmed(Placement(None, (worker,)), math.inf, registry, 5) for _ in range(8)]
    errors = await asyncio.gather(*waiting, return_exceptions=True)
    assert all(error.worker_urls == [worker.url] for error in errors)
    # Eight trials would keep it out for 16 s.
    await until(lambda: worker.health.may_take_trial(despite_probes=True))


async def test_a_worker_that_comes_back_is_read_anew(start, tiny_model, protocol):
    cluster = await start(sim={"protocol": protocol, "served_model_name": "old"}, **EAGER)
    await cluster.worker.stop()
    await until(lambda: not is_healthy(cluster, cluster.worker))
    reborn = {"served_model_name": "new", "weight_version": "2", "protocol": protocol}
    async with simulator(tiny_model, port=cluster.worker.port, **reborn):
        await until(lambda: is_healthy(cluster, cluster.worker))
        info = (await cluster.get("/get_model_info")).json
        assert (info["served_model_name"], info["weight_version"]) == ("new", "2")
        await cluster.whole("/generate", SHORT)


async def test_a_late_first_token_moves_the_request(start, protocol):
    sims = [{"protocol": protocol, "prefill_tokens_per_second": 0.001}, {"protocol": protocol}]
    cluster = await start(count=2, sim=sims, policy="round_robin", first_token_timeout_secs=0.5)
    assert (await cluster.stream("/generate", SHORT))[-1]["output_ids"]
    assert await cluster.metric("tokenway_retries_total") >= 1
    await cluster.until_idle()


async def test_a_whole_http_reply_is_bound_only_by_the_requests_limit(start):
    limits = {"first_token_timeout_secs": 0.05, "request_timeout_secs": 1.5}
    cluster = await start(sim={"protocol": "http", "decode_step_seconds": 0.02}, **limits)
    await cluster.whole("/generate", {**SHORT, "sampling_params": {"max_new_tokens": 10}})
    answer = await cluster.post("/generate", {**SHORT, "sampling_params": {"max_new_tokens": 5000}})
    assert (answer.status, "--request-timeout-secs" in answer.error["message"]) == (504, True)
    await cluster.until_idle()


async def test_comments_keep_an_idle_stream_open(start, protocol):
    cluster = await start(
        sim={"protocol": protocol, "prefill_tokens_per_second": 3}, sse_keepalive_secs=0.05
    )
    answer = await cluster.post("/generate", {**SHORT, "stream": True})
    assert answer.text.startswith(": keep-alive\n\n")
    assert answer.events[-1] == "[DONE]"
    assert (await cluster.whole("/generate", SHORT))["output_ids"]


async def test_a_silent_prefill_worker_strands_nobody_and_ejects_no_decode_worker(start):
    sims = [{"prefill_tokens_per_second": 0.001}, {}, {}, {}]
    flags = {"first_token_timeout_secs": 2, "cb_failure_threshold": 1}
    cluster = await start("pair", count=2, sim=sims, policy="round_robin", **flags)
    await asyncio.gather(*(cluster.whole("/generate", SHORT) for _ in range(20)))
    assert all(is_healthy(cluster, worker) for worker in cluster.workers[1:])


async def test_an_ejected_fleet_stays_ready(start):
    flags = {"cb_failure_threshold": 1, "cb_timeout_duration_secs": 60, "disable_retries": True}
    cluster = await start(sim={"faults": [Fault("refuse")]}, **flags)
    await cluster.post("/generate", SHORT)
    assert not is_healthy(cluster, cluster.worker)
    assert (await cluster.get("/readiness")).status == 200
