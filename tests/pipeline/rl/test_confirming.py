"""Each control answers in time, and says only what the workers have confirmed."""

import asyncio
import json

import pytest

from tests.pipeline.rl.test_controls import SHORT, begin, endless
from tests.support.clusters import CHAT, HELLO, control
from tests.support.simulators import Fault, simulator, until
from tokenway_worker.core.worker import Worker


def finish_of(reply):
    return reply["meta_info"]["finish_reason"]["type"]


@pytest.mark.parametrize("first", ["in_place", "wait"])
async def test_a_second_pause_aborts_what_runs_and_spares_what_waits(start, protocol, first):
    cluster = await start(sim={"protocol": protocol})
    running = begin(cluster, endless())
    await cluster.worker.until_running()
    pausing = begin(cluster, {"mode": first}, "/pause_generation")
    traffic = cluster.router.pipeline.traffic
    await until(lambda: traffic.paused)
    waiting = begin(cluster, SHORT)
    await until(lambda: traffic.waiting)

    assert (await cluster.whole("/pause_generation", {"mode": "abort"}))["aborted"] == 1
    assert (cluster.worker.running, finish_of(await running)) == ([], "abort")
    await pausing
    await cluster.whole("/continue_generation", {})
    assert finish_of(await waiting) == "length"


@pytest.mark.parametrize(
    ("path", "asked"),
    [
        ("/abort_request", {"rid": "a"}),
        ("/abort_request", {"abort_all": True}),
        ("/pause_generation", {"mode": "retract"}),
    ],
    ids=["rid", "all", "retract"],
)
async def test_an_abort_that_is_lost_is_named_and_repeated(
    start, protocol, monkeypatch, path, asked
):
    monkeypatch.setattr("tokenway_pipeline.dispatch.attempt._SECONDS_FOR_OWED_OUTPUTS", 0.05)
    monkeypatch.setattr("tokenway_pipeline.dispatch.attempt._SECONDS_FOR_FAREWELLS", 0.05)
    for module in "grpc", "http":
        monkeypatch.setattr(f"tokenway.backends.{module}.call._ABORT_AGAIN_SECONDS", 0.03)
    cluster = await start(sim={"protocol": protocol})
    running = begin(cluster, endless(rid="a"))
    await cluster.worker.until_running()
    with monkeypatch.context() as deaf:
        deaf.setattr(Worker, "abort", lambda *_: None)
        for _ in range(2):  # The second finds the request over, and the worker still running it.
            answer = await cluster.post(path, {**asked, "timeout": 0.15})
            assert (answer.status, answer.json["aborted"]) == (504, 0)
            [failure] = answer.json["failed"]
            assert (failure["worker"], failure["requests"]) == (cluster.worker.url, ["a"])
            path, asked = "/abort_request", {"abort_all": True}
        assert finish_of(await running) == "abort"
        assert cluster.worker.running
    await cluster.worker.until_idle()
    assert await cluster.whole("/abort_request", {"abort_all": True}) == {"aborted": 0}
    assert not cluster.router.pipeline.traffic.running


async def test_waiting_ends_in_time_and_names_what_still_runs(single):
    running = begin(single, endless(rid="long"))
    await single.worker.until_running()
    answer = await single.post("/pause_generation", {"mode": "wait", "timeout": 0.05})
    assert (answer.status, answer.json["failed"][0]["requests"]) == (504, ["long"])
    assert single.router.pipeline.traffic.paused and not running.done()
    running.cancel()


async def test_a_client_that_never_reads_does_not_hold_a_wait(start, protocol, monkeypatch):
    monkeypatch.setattr("tokenway_pipeline.traffic.interrupting._UNREAD_SECONDS", 0.1)
    cluster = await start(sim={"protocol": protocol})
    body = endless(stream=True, top_logprobs_num=20)
    body["sampling_params"] |= control(step_seconds=0.001)
    async with cluster.session.post(cluster.url + "/generate", json=body):
        running = cluster.router.pipeline.traffic.running
        await until(lambda: any(attempt.unread_since for attempt in running))
        assert (await cluster.whole("/pause_generation", {"mode": "wait"}))["aborted"] == 1
        assert not cluster.worker.running


async def test_continuing_names_a_worker_that_does_not_answer(start, monkeypatch):
    monkeypatch.setattr("tokenway.peers.traffic_control._DESCRIBE_SECONDS", 0.1)
    cluster = await start(sim={"protocol": "http"})
    await cluster.whole("/pause_generation", {})
    await cluster.worker.stop()
    accepted = []
    async with await asyncio.start_server(
        lambda _, writer: accepted.append(writer), "127.0.0.1", cluster.worker.port
    ):
        [failure] = (await cluster.whole("/continue_generation", {}))["failed"]
        for writer in accepted:
            writer.close()
    assert failure == {"worker": cluster.worker.url, "error": "it did not answer within 0.1 s"}


async def test_an_abort_by_prefix_takes_requests_and_prompts_of_a_batch(start, protocol):
    cluster = await start(sim={"protocol": protocol})
    doomed = [begin(cluster, endless(rid=rid)) for rid in ("7-a", "7-b")]
    batch = endless(input_ids=[[5], [6]], rid=["7-c", "8-c"])
    batch["sampling_params"]["max_new_tokens"] = 40
    both, other = begin(cluster, batch), begin(cluster, endless(rid="17-a"))
    await cluster.worker.until_running(5)
    assert await cluster.whole("/abort_request", {"rid_prefix": "7-"}) == {"aborted": 3}
    assert [finish_of(await request) for request in doomed] == ["abort"] * 2
    assert list(map(finish_of, await both)) == ["abort", "length"]
    assert await cluster.whole("/abort_request?rid_prefix=17", None) == {"aborted": 1}
    assert finish_of(await other) == "abort"
    for wrong in {"rid_prefix": ""}, {"rid": "a", "rid_prefix": "b"}, {"rid": "a", "timeout": 0}:
        assert (await cluster.post("/abort_request", wrong)).status == 400


async def test_an_abort_before_the_first_token_has_no_rows_key(start, protocol, layout):
    sim = {"protocol": protocol, "prefill_tokens_per_second": 0.01}
    cluster = await start(layout, sim=sim, strict_outputs=True)
    rows = {"return_routed_experts": True, "return_indexer_topk": True}
    asked = [
        begin(cluster, endless(**rows)),
        asyncio.create_task(cluster.stream("/generate", endless(**rows))),
        begin(cluster, {"messages": HELLO, "return_routed_experts": True}, CHAT),
    ]
    for worker in cluster.workers:
        await worker.until_running(3)
    await cluster.whole("/abort_request", {"abort_all": True})
    for reply in map(json.dumps, await asyncio.gather(*asked)):
        assert '"abort"' in reply
        assert "routed_experts" not in reply and "indexer_topk" not in reply


@pytest.mark.parametrize("stream", [False, True])
async def test_tokens_without_their_rows_after_an_abort_are_a_mismatch(start, protocol, stream):
    cluster = await start(sim={"protocol": protocol})
    cluster.worker.settings.faults = [Fault("drop_output", output="routed_experts")]
    body = endless(return_routed_experts=True, stream=stream)
    running = asyncio.create_task(cluster.post("/generate", body))
    await until(lambda: cluster.worker.tokens_generated)
    await cluster.whole("/abort_request", {"abort_all": True})
    await running
    assert await cluster.metric("tokenway_output_mismatches_total", output="routed_experts") == 1


async def test_a_worker_that_is_behind_gets_no_request_until_it_catches_up(start, protocol):
    sim = {"protocol": protocol, "weight_version": "1"}
    cluster = await start(count=2, sim=sim, policy="round_robin")
    late, early = cluster.workers

    async def versions():
        replies = [await cluster.whole("/generate", SHORT) for _ in range(4)]
        return {reply["meta_info"]["weight_version"] for reply in replies}

    answer = await cluster.whole("/continue_generation", {"weight_version": 2})
    assert answer["behind"] == [late.url, early.url]
    waiting = asyncio.create_task(versions())
    await until(lambda: cluster.router.pipeline.traffic.waiting)
    early.set_weight_version("2")
    assert (await waiting, late.tokens_generated) == ({"2"}, 0)
    problems = [worker["problem"] for worker in (await cluster.get("/workers")).json["workers"]]
    assert problems == ["it lacks weight version '2'", None]

    late.set_weight_version("2")
    await until(lambda: not cluster.router.registry.members[0].awaited_version)
    assert (await versions(), late.tokens_generated) == ({"2"}, 2)
    late.set_weight_version("3")
    assert (await cluster.whole("/continue_generation", {}))["behind"] == []
    assert await versions() == {"2", "3"}


async def test_one_call_updates_each_worker_that_has_an_http_port(start, tiny_model):
    path, update = "/update_weights_from_disk", {"model_path": "/weights", "weight_version": 2}
    admin = {"headers": {"Authorization": "Bearer admin"}}
    async with simulator(tiny_model, protocol="http") as side:
        sims = [{"protocol": "http"}, {"engine_http_port": side.port}, {}]
        cluster = await start(count=3, sim=sims, admin_api_key="admin")
        http, extended, stock = cluster.workers
        listed = (await cluster.get("/workers", **admin)).json["workers"]
        assert [worker["http_url"] for worker in listed] == [http.url, side.url, None]
        assert (await cluster.post(path, update)).status == 401
        assert (await cluster.post(path, {}, **admin)).error["param"] == "model_path"

        await cluster.whole("/continue_generation", {"weight_version": "default"}, **admin)
        answer = await cluster.post(path, update, **admin)
        assert (answer.status, answer.json["success"]) == (502, False)
        results = {url: result["success"] for url, result in answer.json["results"].items()}
        assert results == {http.url: True, extended.url: True}
        [failure] = answer.json["failed"]
        assert (failure["worker"], "--engine-http-port" in failure["error"]) == (stock.url, True)
        assert json.loads(side.bodies[-1]) == {**update, "weight_version": "2"}
        assert (await cluster.whole("/generate", SHORT))["meta_info"]["weight_version"] == "2"

        for path in "/release_memory_occupation", "/resume_memory_occupation":
            failed = (await cluster.post(path, {"tags": ["weights"]}, **admin)).json["failed"]
            errors = {failure["worker"]: failure["error"] for failure in failed}
            assert errors[http.url] == f"{path} gave status 404: 404: Not Found"


async def test_among_several_models_the_weights_go_to_the_named_one(start):
    sims = [{"protocol": "http", "served_model_name": name} for name in ("policy", "judge")]
    cluster = await start(count=2, sim=sims)
    policy, judge = cluster.workers
    update = {"model_path": "/weights", "weight_version": "2"}
    for path in "/update_weights_from_disk", "/continue_generation":
        for wrong in {}, {"model": "other"}:
            assert (await cluster.post(path, update | wrong)).error["param"] == "model"
        answer = await cluster.whole(path, {**update, "model": "policy"})
    assert answer["weight_versions"] == {policy.url: "2", judge.url: "default"}
    assert answer["behind"] == []
    await cluster.whole("/generate", {**SHORT, "model": "judge"})


async def test_a_retraction_reaches_the_samples_that_the_engine_names_itself(start, monkeypatch):
    monkeypatch.setattr("tokenway.fleet.sweeping._AGAIN_SECONDS", 0.03)
    cluster = await start(sim={"protocol": "http"})
    chat = {"messages": HELLO, "n": 2, "max_tokens": 8000, **control(step_seconds=0.01)}
    running = begin(cluster, chat, CHAT)
    await cluster.worker.until_running(2)
    assert (await cluster.whole("/pause_generation", {"mode": "retract"}))["aborted"] == 1
    assert cluster.worker.running == []
    assert [choice["finish_reason"] for choice in (await running)["choices"]] == ["abort"] * 2


async def test_an_engines_controls_get_its_admin_key(start):
    sim = {"protocol": "http", "api_key": "plain"}
    cluster = await start(sim=sim, worker_api_key="plain", worker_admin_api_key="admin")
    await cluster.whole("/generate", SHORT)
    # The simulator has only one key, so it refuses the other.
    answer = await cluster.post("/update_weights_from_disk", {"model_path": "/weights"})
    assert answer.json["failed"][0]["error"].endswith("gave status 401: Unauthorized")

    cluster = await start(sim={"protocol": "http"}, worker_admin_api_key="admin")
    await cluster.whole("/generate", SHORT)
    await cluster.whole("/update_weights_from_disk", {"model_path": "/weights"})
    sent = [headers.get("Authorization") for headers in cluster.worker.headers]
    assert sent == [None, "Bearer admin"]
