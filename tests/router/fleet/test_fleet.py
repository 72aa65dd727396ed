import asyncio
import logging

import pytest

from tests.support.clusters import CHAT, HELLO, control
from tests.support.processes import free_port
from tests.support.simulators import simulator, until
from tokenway.backends.sglang.settings import context_length
from tokenway_pipeline.fleet import Role

SHORT = {"text": "a", "sampling_params": {"max_new_tokens": 1}}


async def test_a_router_starts_with_no_workers(start):
    cluster = await start(count=0)
    statuses = [(await cluster.get(p)).status for p in ("/health", "/liveness", "/readiness")]
    assert statuses == [200, 200, 503]
    assert (await cluster.get("/v1/models")).json == {"object": "list", "data": []}
    assert (await cluster.post("/generate", SHORT)).status == 503


async def test_half_a_pair_is_not_ready(start, tiny_model):
    cluster = await start("pair", count=0)
    async with simulator(tiny_model, disaggregation_mode="prefill") as prefill:
        member = cluster.router.registry.add(prefill.url, Role.PREFILL, None)
        await until(lambda: member.worker.healthy)
        assert member.worker.profile.bootstrap_port == prefill.bootstrap_port
        assert (await cluster.get("/readiness")).status == 503
        assert "decode" in (await cluster.post("/generate", SHORT)).error["message"]


async def test_the_fleet_is_described(start):
    sim = {"served_model_name": "org/tiny", "weight_version": "v7", "context_length": 100}
    cluster = await start("pair", sim=sim)
    assert (await cluster.get("/readiness")).status == 200
    workers = (await cluster.get("/workers")).json["workers"]
    assert [(w["url"], w["worker_type"], w["is_healthy"], w["load"]) for w in workers] == [
        (cluster.workers[0].url, "prefill", True, 0),
        (cluster.workers[1].url, "decode", True, 0),
    ]
    assert [card["id"] for card in (await cluster.get("/v1/models")).json["data"]] == ["org/tiny"]
    assert (await cluster.get("/v1/models/org/tiny")).json["max_model_len"] == 100
    assert (await cluster.get("/get_model_info")).json["weight_version"] == "v7"


@pytest.mark.parametrize("ending", ["/v1", "/v1/"])
async def test_an_http_workers_url_may_end_in_v1(start, tiny_model, ending):
    cluster = await start(count=0)
    async with simulator(tiny_model, protocol="http") as worker:
        for url in worker.url + ending, worker.url:
            await cluster.whole("/workers", {"url": url})
        assert [w["url"] for w in (await cluster.get("/workers")).json["workers"]] == [
            worker.url + ending
        ]
        await cluster.whole(CHAT, {"messages": HELLO, "max_tokens": 1})
        for wrong in worker.url + "/v2", worker.url.replace("http", "grpc") + ending:
            assert (await cluster.post("/workers", {"url": wrong})).error["param"] == "url"
        await cluster.whole("/remove_worker", {"url": worker.url + ending})
    assert (await cluster.get("/list_workers")).json == {"urls": []}


@pytest.mark.parametrize("scheme", ["grpc", "http"])
async def test_a_worker_that_has_yet_to_start_is_no_alarm(start, caplog, scheme):
    caplog.set_level(logging.INFO, "tokenway.fleet")
    cluster, url = await start(count=0), f"{scheme}://127.0.0.1:{free_port()}"
    member = cluster.router.registry.add(url, Role.REGULAR, None)
    await until(lambda: member.unreachable)
    assert [line for line in caplog.messages if url in line] == [
        f"waiting for {url} to open its port"
    ]
    assert "onnect" in (await cluster.get("/workers")).json["workers"][0]["problem"]


async def test_round_robin_takes_turns(start):
    cluster = await start(count=3, policy="round_robin")
    for _ in range(6):
        await cluster.whole("/generate", SHORT)
    assert [len(worker.requests) for worker in cluster.workers] == [2, 2, 2]


async def test_random_reaches_every_worker(start):
    cluster = await start(count=2, policy="random")
    await cluster.whole("/generate", {"text": "a", "sampling_params": {"n": 40}})
    assert all(worker.requests for worker in cluster.workers)


async def test_least_load_passes_over_a_busy_worker(start):
    cluster = await start(count=2, policy="least_load")
    stuck = {"text": "a", "sampling_params": control(fault={"kind": "hang"})}
    busy = asyncio.create_task(cluster.post("/generate", stuck))
    await until(lambda: any(worker.running for worker in cluster.workers))
    for _ in range(4):
        await cluster.whole("/generate", SHORT)
    busy.cancel()
    assert sorted(len(worker.requests) for worker in cluster.workers) == [1, 4]


async def test_a_long_prompt_goes_to_the_worker_with_room(start):
    cluster = await start(count=2, sim=[{"context_length": 50}, {"context_length": 500}])
    for _ in range(3):
        await cluster.whole("/generate", {"input_ids": [5] * 100})
    assert [len(worker.requests) for worker in cluster.workers] == [0, 3]


async def test_several_models_are_told_apart_by_name(start):
    cluster = await start(count=2, sim=[{"served_model_name": "a"}, {"served_model_name": "b"}])
    await cluster.whole(CHAT, {"messages": HELLO, "model": "b"})
    assert [len(worker.requests) for worker in cluster.workers] == [0, 1]
    unknown = await cluster.post(CHAT, {"messages": HELLO, "model": "c"})
    assert (unknown.status, unknown.error["message"][-4:]) == (404, "a, b")
    assert (await cluster.post("/generate", SHORT)).error["param"] == "model"


@pytest.mark.parametrize(
    ("server_args", "max_prompt", "reported", "expected"),
    [({}, 8186, 500_000, 8192), ({"context_length": 4096.0}, None, 500_000, 4096), ({}, 0, 9, 9)],
)
def test_the_context_is_not_the_kv_pools_size(server_args, max_prompt, reported, expected):
    assert context_length(server_args, max_prompt, reported) == expected
