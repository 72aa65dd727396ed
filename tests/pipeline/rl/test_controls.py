"""What a trainer does between rollouts."""

import asyncio
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clusters import CHAT, HELLO, control
from tests.support.processes import free_port
from tests.support.simulators import simulator, until

SHORT = {"input_ids": list(range(10, 50)), "sampling_params": {"max_new_tokens": 1}}


def endless(**fields):
    params = {"max_new_tokens": 8000, **control(step_seconds=0.01)}
    return {"input_ids": [5], "sampling_params": params, "return_logprob": True, **fields}


def begin(cluster, body, path="/generate"):
    return asyncio.create_task(cluster.whole(path, body))


async def test_workers_come_and_go_by_every_route(start, tiny_model, protocol):
    cluster = await start(count=0)
    async with simulator(tiny_model, protocol=protocol) as worker:
        url = worker.url + "/"
        for remove in ("id", "url", "old"):
            if remove == "old":
                added = await cluster.whole(f"/add_worker?url={url}", None)
            else:
                added = await cluster.whole("/workers", {"url": url, "bootstrap_port": None})
            await cluster.whole("/generate", SHORT)
            assert (await cluster.whole("/workers", {"url": worker.url}))["id"] == added["id"]
            assert (await cluster.get("/list_workers")).json == {"urls": [url]}
            assert (await cluster.get("/workers/" + added["id"])).json["is_healthy"]
            if remove == "old":
                await cluster.whole("/remove_worker", {"url": url})
            else:
                name = added["id"] if remove == "id" else quote(url, safe="")
                assert (await cluster.call("DELETE", "/workers/" + name)).status == 200
            assert (await cluster.get("/workers/" + added["id"])).status == 404
            assert (await cluster.post("/generate", SHORT)).status == 503


async def test_a_worker_that_cannot_be_added_is_told_why(start, tiny_model, protocol):
    cluster = await start(count=0, worker_startup_timeout_secs=0.3)
    async with simulator(tiny_model, protocol=protocol) as sick:
        sick.set_health("unhealthy")
        for url, why in [
            (f"{protocol}://127.0.0.1:{free_port()}", "connect"),
            (sick.url, "health"),
        ]:
            answer = await cluster.post("/workers", {"url": url})
            assert (answer.status, why in answer.error["message"].lower()) == (503, True)
    for body, field in [
        ({"url": "ftp://a:1"}, "url"),
        ({"url": "a", "worker_type": "x"}, "worker_type"),
    ]:
        assert (await cluster.post("/workers", body)).error["param"] == field
    assert (await cluster.get("/workers")).json["workers"] == []


async def test_a_removed_worker_finishes_what_it_has(start, protocol):
    cluster = await start(sim={"protocol": protocol})
    body = {
        "input_ids": [5],
        "sampling_params": {"max_new_tokens": 30, **control(step_seconds=0.02)},
    }
    running = begin(cluster, body)
    await cluster.worker.until_running()
    await cluster.whole("/remove_worker", {"url": cluster.worker.url})
    assert not running.done()
    assert len((await running)["output_ids"]) == 30


async def test_an_abort_takes_the_whole_id_and_never_a_prefix(start, protocol, layout):
    cluster = await start(layout, sim={"protocol": protocol})
    short, long = begin(cluster, endless(rid="ab")), begin(cluster, endless(rid="abc"))
    await cluster.worker.until_running(2)
    await until(lambda: cluster.worker.tokens_generated > 6)
    assert await cluster.whole("/abort_request", {"rid": "a"}) == {"aborted": 0}
    await cluster.whole("/abort_request", {"rid": "ab"})
    reply = await short
    meta = reply["meta_info"]
    assert (meta["id"], meta["finish_reason"]["type"]) == ("ab", "abort")
    assert [entry[1] for entry in meta["output_token_logprobs"]] == reply["output_ids"] != []
    assert (long.done(), len(cluster.worker.running)) == (False, 1)
    long.cancel()
    assert (await cluster.post("/abort_request", {})).error["param"] == "rid"


async def test_one_prompt_of_a_batch_can_be_aborted(start, protocol):
    cluster = await start(sim={"protocol": protocol})
    body = endless(input_ids=[[5], [6]], rid=["x", "y"])
    body["sampling_params"]["max_new_tokens"] = 80
    running = begin(cluster, body)
    await cluster.worker.until_running(2)
    await cluster.whole("/abort_request", {"rid": "y"})
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in await running] == [
        "length",
        "abort",
    ]


async def test_aborting_all_answers_when_nothing_runs(start, protocol, layout):
    cluster = await start(layout, count=2, sim={"protocol": protocol})
    n = 1 if (protocol, layout) == ("http", "pair") else 2  # The engine refuses more.
    chat = {"messages": HELLO, "n": n, "max_tokens": 8000, **control(step_seconds=0.01)}
    rollouts, chatting = [begin(cluster, endless()) for _ in range(4)], begin(cluster, chat, CHAT)
    streaming = asyncio.create_task(cluster.stream("/generate", endless()))
    await until(lambda: sum(len(worker.running) for worker in cluster.workers[-2:]) == 5 + n)

    assert await cluster.whole("/abort_request", {"abort_all": True}) == {"aborted": 6}
    assert [w["load"] for w in (await cluster.get("/workers")).json["workers"]] == [0] * len(
        cluster.workers
    )
    replies = [*await asyncio.gather(*rollouts), (await streaming)[-1]]
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"abort"}
    assert [choice["finish_reason"] for choice in (await chatting)["choices"]] == ["abort"] * n
    await cluster.until_idle()
    assert await cluster.metric("tokenway_retries_total") == 0


async def test_a_pause_holds_new_requests_until_the_new_weights_are_in(start, protocol):
    cluster = await start(sim={"protocol": protocol, "weight_version": "1"})
    running = begin(cluster, endless())
    await cluster.worker.until_running()
    await cluster.whole("/pause_generation", None)
    assert (await running)["meta_info"]["finish_reason"]["type"] == "abort"

    waiting, doomed = begin(cluster, SHORT), begin(cluster, {**SHORT, "rid": "doomed"})
    await until(lambda: "doomed" in cluster.router.pipeline.traffic.by_id)
    await cluster.whole("/abort_request", {"rid": "doomed"})
    reply = await doomed
    assert (reply["output_ids"], reply["meta_info"]["finish_reason"]["type"]) == ([], "abort")
    assert not waiting.done()

    cluster.worker.set_weight_version("2")
    resumed = await cluster.whole("/continue_generation", None)
    assert resumed["weight_versions"] == {cluster.worker.url: "2"}
    assert (await waiting)["meta_info"]["weight_version"] == "2"


async def test_a_pause_can_wait_for_running_requests(single):
    body = {
        "input_ids": [5],
        "sampling_params": {"max_new_tokens": 10, **control(step_seconds=0.02)},
    }
    running = begin(single, body)
    await single.worker.until_running()
    await single.whole("/pause_generation", {"mode": "wait"})
    assert single.worker.tokens_generated == 10
    assert (await running)["meta_info"]["finish_reason"]["type"] == "length"


async def test_flush_loads_and_metrics_reach_every_worker(start, protocol):
    cluster = await start(count=2, sim={"protocol": protocol}, policy="round_robin")
    cached = []
    for flush in (False, False, True):
        if flush:
            assert (await cluster.whole("/flush_cache", None))["workers_flushed"] == 2
        replies = [await cluster.whole("/generate", SHORT) for _ in range(2)]
        cached += [reply["meta_info"]["cached_tokens"] for reply in replies]
    assert cached == [0, 0, 32, 32, 0, 0]

    running = begin(cluster, endless())
    await until(lambda: any(worker.running for worker in cluster.workers))
    loads = (await cluster.get("/get_loads")).json["workers"]
    assert sorted(entry["ranks"][0]["num_running_reqs"] for entry in loads) == [0, 1]
    families = text_string_to_metric_families((await cluster.get("/engine_metrics")).text)
    [family] = [family for family in families if family.name == "sglang_num_running_reqs"]
    assert {s.labels["worker_addr"] for s in family.samples} == {w.url for w in cluster.workers}
    running.cancel()


@pytest.mark.parametrize("hidden", [False, True])
async def test_loads_show_the_generation_speed_unless_the_worker_hides_it(start, hidden):
    cluster = await start(sim={"hide_throughput": hidden})
    running = begin(cluster, endless())
    await until(lambda: cluster.worker.tokens_generated > 15)
    [worker] = (await cluster.get("/get_loads")).json["workers"]
    running.cancel()
    assert (worker["ranks"][0]["gen_throughput"] == 0) == hidden
