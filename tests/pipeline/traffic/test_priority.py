"""Tenants' priorities, and a request's own, through a router and its workers."""

import asyncio
import json

import grpc
import pytest

from tests.support.clusters import CHAT, HELLO, control
from tests.support.simulators import until
from tests.support.tenants import ADMIN, key_of, tenant_flags
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceStub

WARNING = "X-Tokenway-Warning"
STUCK = {"input_ids": [5], "sampling_params": control(fault={"kind": "hang"})}
SCHEDULING = {"enable_priority_scheduling": True}


def short(token, **more):
    return {"input_ids": [token], "sampling_params": {"max_new_tokens": 1}, **more}


@pytest.fixture
def tenants(tmp_path):
    return tenant_flags(tmp_path, chat={"priority": "high"}, batch={"priority": "low"})


async def behind_a_stuck_one(cluster, waiting, *requests):
    """Sends them one by one. Gives their answers, and the tokens that the worker saw, in order."""
    stuck = asyncio.create_task(cluster.post("/generate", STUCK, **key_of("batch")))
    await cluster.worker.until_running()
    tasks = []
    for tenant, body in requests:
        tasks.append(asyncio.create_task(cluster.post("/generate", body, **key_of(tenant))))
        await until(lambda: waiting() + sum(task.done() for task in tasks) == len(tasks))
    stuck.cancel()
    answers = await asyncio.gather(*tasks)
    return answers, [sent.tokenized.input_ids[0] for sent in cluster.worker.requests[1:]]


async def test_at_admission_the_high_tenant_goes_first_and_pushes_the_lowest_out(start, tenants):
    cluster = await start(max_concurrent_requests=1, queue_size=3, **tenants)
    admission = cluster.router.pipeline.traffic.admission
    answers, order = await behind_a_stuck_one(
        cluster,
        lambda: admission.queued,
        *[("batch", short(10)), ("batch", short(11)), ("batch", short(12, priority=1))],
        ("chat", short(13)),
    )
    assert [answer.status for answer in answers] == [200, 429, 200, 200]
    assert order == [13, 12, 10]


@pytest.mark.parametrize("model", ["small", None])
async def test_at_admission_it_counts_however_the_model_is_named(start, tmp_path, model):
    cluster = await start(
        count=2,
        sim=[{"served_model_name": name} for name in ("other", "llama")],
        model_aliases={"small": "llama"},
        max_concurrent_requests=1,
        **tenant_flags(tmp_path, batch={"models": ["small"]}),
    )
    _, order = await behind_a_stuck_one(
        cluster,
        lambda: cluster.router.pipeline.traffic.admission.queued,
        *[("batch", short(10, model=model)), ("batch", short(11, model=model, priority=1))],
    )
    assert order == [11, 10]


async def test_a_sessions_turns_wait_at_admission_in_their_tenants_order(start, tenants):
    cluster, ended = await start(max_concurrent_requests=1, **tenants), []

    async def take_turn(name):
        session = (await cluster.whole("/sessions", {"tenant": name}, **ADMIN))["session_id"]
        turn = {"messages": HELLO, "max_tokens": 1}
        await cluster.whole(f"/sessions/{session}{CHAT}", turn, **key_of(name))
        ended.append(name)

    stuck = asyncio.create_task(cluster.post("/generate", STUCK, **key_of("batch")))
    await cluster.worker.until_running()
    async with asyncio.TaskGroup() as group:
        for count, name in enumerate(["batch", "chat"], 1):
            group.create_task(take_turn(name))
            await until(lambda n=count: cluster.router.pipeline.traffic.admission.queued == n)
        stuck.cancel()
    assert ended == ["chat", "batch"]


async def test_tenants_wait_in_the_router_for_a_place_in_the_workers_batch(start, tenants):
    cluster = await start(sim={"max_running_requests": 1}, policy="round_robin", **tenants)
    _, order = await behind_a_stuck_one(
        cluster,
        lambda: cluster.router.pipeline.selector.held,
        *[("batch", short(10)), ("batch", short(11, priority=1)), ("chat", short(12))],
    )
    assert order == [12, 11, 10]
    await cluster.until_idle()


async def test_the_time_limit_of_a_request_ends_its_wait_for_a_worker(start, tenants):
    cluster = await start(sim={"max_running_requests": 1}, request_timeout_secs=0.2, **tenants)
    cluster.router.registry.members[0].worker.load += 1  # as a peer's request would
    answer = await cluster.post("/generate", short(5), **key_of("batch"))
    assert (answer.status, cluster.worker.requests) == (504, [])
    assert cluster.router.pipeline.selector.held == 0


async def test_a_held_request_waits_on_for_weights_that_are_required_meanwhile(start, tenants):
    cluster = await start(sim={"max_running_requests": 1, "weight_version": "1"}, **tenants)
    pipeline = cluster.router.pipeline
    stuck = asyncio.create_task(cluster.post("/generate", STUCK, **key_of("batch")))
    await cluster.worker.until_running()
    held = asyncio.create_task(cluster.whole("/generate", short(5), **key_of("batch")))
    await until(lambda: pipeline.selector.held)
    await cluster.whole("/continue_generation", {"weight_version": 2}, **ADMIN)
    await until(lambda: pipeline.traffic.waiting)
    stuck.cancel()
    cluster.worker.set_weight_version("2")
    assert (await held)["meta_info"]["weight_version"] == "2"


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_it_reaches_an_engine_that_schedules_by_it_in_every_api(start, protocol):
    cluster = await start(
        sim={"protocol": protocol, **SCHEDULING}, tokenize_in_router=True, grpc_port=0
    )
    for priority, (path, body) in enumerate(
        [
            ("/generate", short(5)),
            (CHAT, {"messages": HELLO, "max_tokens": 1}),
            ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
            ("/v1/responses", {"input": "a", "max_output_tokens": 16, "store": False}),
            ("/v1/messages", {"messages": HELLO, "max_tokens": 1}),
        ]
    ):
        answer = await cluster.post(path, body | {"priority": priority})
        assert (answer.status, answer.headers.get(WARNING)) == (200, None), answer.text
    async with grpc.aio.insecure_channel(f"127.0.0.1:{cluster.router.grpc_port}") as channel:
        await InferenceStub(channel).Generate(pb.GenerateRequest(input_ids=[5], priority=-7))
    sent = [options.priority for options in cluster.worker.options if options.HasField("priority")]
    sent += [json.loads(body)["priority"] for body in cluster.worker.bodies]
    assert sent == [0, 1, 2, 3, 4, -7]


async def test_it_is_kept_from_other_engines_and_never_fails_a_request(single):
    for priority, cause in (3, "does not schedule by it"), ("high", "not a 64-bit"), (2**63, "not"):
        answer = await single.post("/generate", short(5, priority=priority))
        assert (answer.status, cause in answer.headers[WARNING]) == (200, True)
    assert not any(options.HasField("priority") for options in single.worker.options)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_only_a_high_tenant_gives_the_engine_a_number(start, tenants, protocol):
    cluster = await start(sim={"protocol": protocol, **SCHEDULING}, **tenants)
    high, low = [
        await cluster.post("/generate", short(5, priority=9), **key_of(name))
        for name in ("chat", "batch")
    ]
    assert (high.status, low.status, WARNING in high.headers) == (200, 200, False)
    assert "the tenant's priority is not high" in low.headers[WARNING]
    sent = [options.priority or None for options in cluster.worker.options]
    sent += [json.loads(body).get("priority") for body in cluster.worker.bodies]
    assert sent == [9, None]


async def test_the_simulator_itself_runs_the_highest_first(start):
    cluster, ended = await start(sim={"max_running_requests": 1, **SCHEDULING}), []

    async def send(priority):
        await cluster.whole("/generate", short(5, priority=priority))
        ended.append(priority)

    stuck = asyncio.create_task(cluster.post("/generate", STUCK))
    await cluster.worker.until_running()
    async with asyncio.TaskGroup() as group:
        for count, priority in enumerate([0, None, 1, 2], 2):
            group.create_task(send(priority))
            await cluster.worker.until_running(count)
        cluster.worker.settings.prefill_tokens_per_second = 20
        stuck.cancel()
    assert ended == [0, 2, 1, None]
