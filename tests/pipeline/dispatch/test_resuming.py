"""A worker fails in the middle of a reply."""

import asyncio

import pytest

from tests.support.clusters import CHAT, HELLO, control
from tests.support.replies import add_up_chat, add_up_increments, without_varying
from tests.support.simulators import Fault, until

LOGPROBS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
FAST = {"policy": "round_robin", "retry_initial_backoff_ms": 1}


def generate(fields=(), **params):
    return {"text": "one two", "sampling_params": {"max_new_tokens": 12, **params}, **dict(fields)}


def fail_next(cluster, kind="fail", after_tokens=5):
    """Only the worker that round robin takes next is faulty."""
    generating = cluster.workers[-2:]
    registry = cluster.router.registry
    first, second = sorted(generating, key=lambda w: registry.find(w.url).worker.last_picked)
    first.settings.faults, second.settings.faults = [Fault(kind, after_tokens=after_tokens)], []
    for worker in generating:
        registry.find(worker.url).worker.health.succeeded()


@pytest.mark.parametrize("kind", ["fail", "truncate", "hang"])
async def test_the_reply_is_that_of_one_request(start, layout, transport, kind):
    flags = {"inter_token_timeout_secs": 0.4} if kind == "hang" else {}
    cluster = await start(layout, count=2, grpc_transport=transport, **FAST, **flags)
    body = generate(LOGPROBS, stream_interval=1, min_new_tokens=7)
    expected = without_varying(await cluster.whole("/generate", body))
    chat = {"messages": HELLO, "max_tokens": 12, "logprobs": True}
    expected_chat = await cluster.whole(CHAT, chat)

    fail_next(cluster, kind)
    whole = without_varying(await cluster.whole("/generate", body))
    assert (whole["meta_info"].pop("resumed"), whole) == (1, expected)

    fail_next(cluster, kind)
    events = await cluster.stream("/generate", {**body, "incremental_streaming_output": True})
    streamed = without_varying(add_up_increments(events))
    assert (streamed["meta_info"].pop("resumed"), streamed) == (1, expected)

    fail_next(cluster, kind)
    events = await cluster.stream(CHAT, {**chat, "stream_options": {"include_usage": True}})
    assert add_up_chat(events) == expected_chat["choices"]
    assert events[-1]["usage"]["total_tokens"] == expected_chat["usage"]["total_tokens"]
    assert await cluster.metric("tokenway_retries_total", kind="resume") == 3
    await cluster.until_idle()


async def test_a_stop_string_can_span_the_move(start, tokenizer):
    cluster = await start(count=2, **FAST)
    plain = await cluster.whole("/generate", generate())
    pieces = [tokenizer.piece(token_id).decode() for token_id in plain["output_ids"]]
    body = generate(stop=pieces[4][-1:] + pieces[5] + pieces[6][:2])
    expected = await cluster.whole("/generate", body)
    fail_next(cluster)
    *_, last = await cluster.stream("/generate", body)
    assert (last["text"], last["meta_info"]["resumed"]) == (expected["text"], 1)
    assert last["meta_info"]["finish_reason"]["type"] == "stop"


@pytest.mark.parametrize("kind", ["fail", "truncate", "hang"])
async def test_a_worker_that_dies_after_the_last_token_costs_nothing(start, kind):
    cluster = await start(count=2, inter_token_timeout_secs=0.4, **FAST)
    fail_next(cluster, kind, after_tokens=12)
    *_, last = await cluster.stream("/generate", generate())
    assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 12}
    assert sum(len(worker.requests) for worker in cluster.workers) == 1


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (generate(sampling_seed=1), "seed"),
        (generate(frequency_penalty=0.5), "frequency_penalty"),
        (generate(repetition_penalty=1.1), "repetition_penalty"),
        (generate({"return_hidden_states": "last"}), "hidden states"),
        (generate(regex="a+", **control(script=[70] * 12)), "grammar"),
    ],
)
async def test_what_cannot_be_continued_restarts_unseen_or_ends_in_an_error(start, body, why):
    cluster = await start(count=2, **FAST)
    expected = without_varying(await cluster.whole("/generate", body))
    fail_next(cluster)
    assert without_varying(await cluster.whole("/generate", body)) == expected
    assert await cluster.metric("tokenway_retries_total", kind="restart") == 1
    fail_next(cluster)
    *events, last = (await cluster.post("/generate", {**body, "stream": True})).events
    assert (len(events[-1]["output_ids"]), last["error"]["code"]) == (5, "worker_failed")
    assert why in last["error"]["message"].partition("cannot be resumed")[2]


async def test_rows_and_masks_are_whole_after_a_move(start):
    cluster = await start(count=2, **FAST)
    asked = ("return_routed_experts", "return_indexer_topk", "return_sampling_mask")
    body = generate(dict.fromkeys(asked, True), top_k=3)
    expected = without_varying(await cluster.whole("/generate", body))
    fail_next(cluster)
    last = without_varying((await cluster.stream("/generate", body))[-1])
    assert (last["meta_info"].pop("resumed"), last) == (1, expected)


async def test_an_output_never_mixes_weight_versions(start):
    cluster = await start(count=2, sim=[{"weight_version": "1"}, {"weight_version": "2"}], **FAST)
    cluster.workers[0].settings.faults = [Fault("fail", after_tokens=5)]
    meta = (await cluster.whole("/generate", generate()))["meta_info"]
    assert (meta["weight_version"], "resumed" in meta) == ("2", False)

    cluster.workers[0].settings.faults = []
    slow = generate({"stream": True}, max_new_tokens=500, **control(step_seconds=0.01))
    streaming = asyncio.create_task(cluster.post("/generate", slow))
    await until(lambda: cluster.workers[0].tokens_generated > 10)
    await cluster.workers[0].stop()
    *events, last = (await streaming).events
    assert ({e["meta_info"]["weight_version"] for e in events}, "error" in last) == ({"1"}, True)


async def test_a_version_that_changed_behind_the_routers_back_is_noticed(start):
    cluster = await start(count=2, **FAST)
    cluster.workers[1].set_weight_version("new")
    cluster.workers[0].settings.faults = [Fault("fail", after_tokens=5)]
    events = (await cluster.post("/generate", generate({"stream": True}))).events
    assert {e["meta_info"]["weight_version"] for e in events if "meta_info" in e} == {"default"}


async def test_all_the_streams_of_a_dead_worker_move(start, transport):
    sims = [{"faults": [Fault("hang", after_tokens=5)]}, {}]
    cluster = await start(count=2, grpc_transport=transport, sim=sims, **FAST)
    body = generate({"incremental_streaming_output": True}, max_new_tokens=40)
    streams = [asyncio.create_task(cluster.stream("/generate", body)) for _ in range(60)]
    await cluster.workers[0].until_running(30)
    await cluster.workers[0].stop()
    outputs = {
        tuple(add_up_increments(events)["output_ids"]) for events in await asyncio.gather(*streams)
    }
    assert [len(ids) for ids in outputs] == [40]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_a_dead_prefill_worker_is_passed_over(start, protocol):
    cluster = await start("pair", count=2, sim={"protocol": protocol}, **FAST)
    await cluster.workers[0].stop()
    for _ in range(3):
        await cluster.whole("/generate", generate(LOGPROBS))
    await cluster.until_idle()


async def test_a_request_that_fails_everywhere_is_given_up(start):
    cluster = await start(count=6, retry_max_retries=3, **FAST)
    answer = await cluster.post(
        "/generate", generate(**control(fault={"kind": "fail", "after_tokens": 1}))
    )
    assert (answer.status, sum(len(worker.requests) for worker in cluster.workers)) == (503, 3)


async def test_a_failing_fleet_is_not_flooded_with_retries(start):
    cluster = await start(count=2, sim={"faults": [Fault("refuse")]})
    await cluster.post("/generate", generate())
    await asyncio.gather(*(cluster.post("/generate", generate()) for _ in range(50)))
    retries = await cluster.metric("tokenway_retries_total")
    assert 4 < retries <= 4 + 4 * 10


async def test_a_clients_error_is_not_retried_and_ejects_nobody(start):
    cluster = await start(count=2, cb_failure_threshold=1, **FAST)
    body = generate(**control(fault={"kind": "refuse", "code": "INVALID_ARGUMENT"}))
    assert [(await cluster.post("/generate", body)).status for _ in range(4)] == [400] * 4
    assert [len(worker.requests) for worker in cluster.workers] == [2, 2]
    assert all(worker["is_healthy"] for worker in (await cluster.get("/workers")).json["workers"])


async def test_retries_can_be_turned_off(start):
    cluster = await start(count=2, disable_retries=True, **FAST)
    fail_next(cluster)
    assert (await cluster.post("/generate", generate())).status == 503
