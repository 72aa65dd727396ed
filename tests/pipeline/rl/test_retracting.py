"""A sample goes on from its tokens, across a weight update and across a worker's death."""

import asyncio
import base64
import json

import numpy as np
import pytest

from tests.pipeline.dialects.chat.support import MARKERS, TAGGED_CALL, TEMPLATE, TOOLS, saying
from tests.support.clusters import CHAT, HELLO, control
from tests.support.docs import example
from tests.support.replies import add_up_chat
from tests.support.simulators import Fault, until
from tests.support.tiny_model import write_tiny_model

PROMPT = list(range(10, 30))
LENGTH = 30
ROWS = {"return_routed_experts": True, "routed_experts_start_len": 5, "return_indexer_topk": True}


def rollout(prompt=PROMPT, length=LENGTH, params=(), **fields):
    params = {"max_new_tokens": length, **dict(params)}
    return {"input_ids": prompt, "sampling_params": params, "return_logprob": True, **fields}


async def last_of(cluster, body, stream):
    if stream:
        return (await cluster.stream("/generate", body))[-1]
    return await cluster.whole("/generate", body)


def hang_after(cluster, tokens):
    cluster.worker.settings.faults = [Fault("hang", after_tokens=tokens)]


async def update(cluster, version, *, then_hang_after=None):
    paused = await cluster.whole("/pause_generation", {"mode": "retract"})
    assert not any(worker.running for worker in cluster.workers)
    cluster.worker.settings.faults = []
    if then_hang_after is not None:
        hang_after(cluster, then_hang_after)
    for worker in cluster.workers:
        worker.set_weight_version(version)
    await cluster.whole("/continue_generation", {"weight_version": version})
    return paused["retracted"], paused["aborted"]


async def until_made(cluster, tokens):
    await until(lambda: cluster.worker.tokens_generated == tokens)


def spans(meta):
    return [(span["version"], span["start"], span["end"]) for span in meta["weight_versions"]]


def row_starts(worker):
    over_http = [json.loads(body)["routed_experts_start_len"] for body in worker.bodies]
    return over_http or [options.routed_experts_start for options in worker.options]


def assert_rows(cluster, reply):
    for kind, start in ("routed_experts", 5), ("indexer_topk", 0):
        expected = cluster.worker.expected_rows(kind, PROMPT + reply["output_ids"])[start:-1]
        rows = np.frombuffer(base64.b64decode(reply["meta_info"][kind]), "<i4")
        np.testing.assert_array_equal(rows, expected.reshape(-1))


@pytest.mark.parametrize("stream", [False, True])
async def test_one_reply_has_a_span_for_each_version_and_all_its_rows(
    start, protocol, layout, stream
):
    sim = {"protocol": protocol, "weight_version": "1", "decode_repeats_prompt_rows": True}
    cluster = await start(layout, sim=sim, strict_outputs=True, tokenize_in_router=True)
    hang_after(cluster, 7)
    asked = rollout(**ROWS, return_hidden_states=True, return_sampling_mask=True)
    asked["sampling_params"]["top_k"] = 4
    running = asyncio.create_task(last_of(cluster, asked, stream))
    await until_made(cluster, 7)
    assert await update(cluster, "2", then_hang_after=4) == (1, 0)
    await until_made(cluster, 11)
    assert await update(cluster, "3") == (1, 0)

    reply = await running
    meta, ids = reply["meta_info"], reply["output_ids"]
    assert spans(meta) == [("1", 0, 7), ("2", 7, 11), ("3", 11, LENGTH)]
    assert (meta["weight_version"], meta["finish_reason"]["type"]) == ("3", "length")
    assert (meta["prompt_tokens"], "resumed" in meta) == (len(PROMPT), False)
    assert cluster.worker.tokens_generated == len(meta["output_token_sampling_mask"]) == LENGTH
    assert len(meta["hidden_states"]) == LENGTH
    assert_rows(cluster, reply)
    assert row_starts(cluster.worker) == [5, len(PROMPT) + 6, len(PROMPT) + 10]
    for version, begin, end in spans(meta):
        for worker in cluster.workers:
            worker.set_weight_version(version)
        await cluster.whole("/continue_generation", {})
        afresh = await cluster.whole("/generate", rollout(PROMPT + ids[:begin], end - begin))
        scored = afresh["meta_info"]["output_token_logprobs"]
        assert scored == meta["output_token_logprobs"][begin:end]


async def test_the_documented_labels(start):
    cluster = await start(sim={"weight_version": "6"})
    hang_after(cluster, 298)
    asked = rollout(length=753, params={"ignore_eos": True})
    running = asyncio.create_task(last_of(cluster, asked, False))
    await until_made(cluster, 298)
    await update(cluster, "7")
    documented = json.loads(example("rl.md", "298"))
    assert documented.items() <= (await running)["meta_info"].items()


async def test_rows_are_whole_after_a_retraction_and_then_a_death(start, protocol, layout):
    sim = {"protocol": protocol, "weight_version": "1"}
    cluster = await start(layout, sim=sim, strict_outputs=True, tokenize_in_router=True)
    hang_after(cluster, 7)
    asked = rollout(params={"stream_interval": 1}, **ROWS)
    running = asyncio.create_task(last_of(cluster, asked, True))
    await until_made(cluster, 7)
    await cluster.whole("/pause_generation", {"mode": "retract"})
    cluster.worker.settings.faults = [Fault("fail", after_tokens=12)]
    for worker in cluster.workers:
        worker.set_weight_version("2")
    await cluster.whole("/continue_generation", {})

    reply = await running
    assert spans(reply["meta_info"]) == [("1", 0, 7), ("2", 7, LENGTH)]
    assert reply["meta_info"]["resumed"] == 1
    assert_rows(cluster, reply)
    # The rows of the first weights are kept, and those that died are made again by their own.
    assert row_starts(cluster.worker) == [5, len(PROMPT) + 6, len(PROMPT) + 6 + (layout == "pair")]


async def test_rows_are_fetched_anew_when_the_worker_dies_after_the_last_token(start):
    cluster = await start(count=2, policy="round_robin", strict_outputs=True)
    expected = await cluster.whole("/generate", rollout(**ROWS))
    for worker in cluster.workers:
        worker.settings.faults = [Fault("fail", after_tokens=LENGTH)]
    for stream in False, True:
        reply = await last_of(cluster, rollout(**ROWS), stream)
        assert reply["output_ids"] == expected["output_ids"]
        assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": LENGTH}
        assert reply["meta_info"]["resumed"] == 1
        assert_rows(cluster, reply)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_that_an_update_cuts_in_two_is_parsed_once(start, tmp_path, stream):
    model = write_tiny_model(tmp_path, template=TEMPLATE, extra_special=MARKERS)
    cluster = await start(model=model, sim={"weight_version": "1"})
    hang_after(cluster, 20)
    body = {"messages": HELLO, "tools": TOOLS, **saying(cluster, TAGGED_CALL, continues=True)}
    running = asyncio.create_task(
        cluster.stream(CHAT, body) if stream else cluster.whole(CHAT, body)
    )
    await until_made(cluster, 20)
    assert await update(cluster, "2") == (1, 0)

    reply = await running
    [choice] = add_up_chat(reply) if stream else reply["choices"]
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Tromsø"}
    assert (choice["finish_reason"], choice["message"]["content"] or None) == ("tool_calls", None)
    if not stream:
        assert spans(reply["metadata"]) == [
            ("1", 0, 20),
            ("2", 20, cluster.worker.tokens_generated),
        ]


async def test_what_cannot_be_continued_exactly_is_aborted_and_counted(start):
    cluster = await start(sim={"weight_version": "1", "context_length": 64})
    hang_after(cluster, 7)
    bodies = [
        rollout(),
        rollout(params={"frequency_penalty": 0.5, **control(script=list(range(100, 140)))}),
        rollout(params={"sampling_seed": 1}),
        rollout(list(range(53)), 8),  # With its tokens, it is longer than a prompt may be.
    ]
    running = asyncio.gather(*(cluster.whole("/generate", body) for body in bodies))
    await until_made(cluster, 4 * 7)
    assert await update(cluster, "2") == (1, 3)
    ends = [(r["meta_info"]["finish_reason"]["type"], len(r["output_ids"])) for r in await running]
    assert ends == [("length", LENGTH), *[("abort", 7)] * 3]


async def test_a_relayed_request_is_aborted_with_its_tokens(start):
    cluster = await start(sim={"protocol": "http"})
    hang_after(cluster, 7)
    running = asyncio.create_task(cluster.whole("/generate", rollout()))
    await until_made(cluster, 7)
    assert await update(cluster, "2") == (0, 1)
    assert spans((await running)["meta_info"]) == [("default", 0, 7)]


async def test_a_request_without_a_token_starts_again_whatever_it_asks(start):
    cluster = await start()
    hang_after(cluster, 0)
    running = asyncio.create_task(cluster.whole("/generate", rollout(params={"sampling_seed": 1})))
    await cluster.worker.until_running()
    assert await update(cluster, "2") == (1, 0)
    assert spans((await running)["meta_info"]) == [("2", 0, LENGTH)]


@pytest.mark.parametrize("abort", [("/abort_request", {"rid": "a"}), ("/pause_generation", {})])
async def test_a_retracted_request_can_be_aborted_with_its_tokens_and_rows(start, abort):
    cluster = await start(strict_outputs=True)
    hang_after(cluster, 7)
    running = asyncio.create_task(cluster.whole("/generate", rollout(rid="a", **ROWS)))
    await until_made(cluster, 7)
    await cluster.whole("/pause_generation", {"mode": "retract"})
    assert (await cluster.whole(*abort))["aborted"] == 1
    reply = await running
    assert (reply["meta_info"]["finish_reason"]["type"], len(reply["output_ids"])) == ("abort", 7)
    assert_rows(cluster, reply)


async def test_a_request_whose_worker_died_just_before_follows_the_update(start):
    cluster = await start(sim={"weight_version": "1"}, retry_initial_backoff_ms=300)
    cluster.worker.settings.faults = [Fault("fail", after_tokens=7)]
    running = asyncio.create_task(last_of(cluster, rollout(), True))
    await until(lambda: cluster.router.registry.members[0].worker.health.failures)
    await update(cluster, "2")
    assert spans((await running)["meta_info"]) == [("1", 0, 7), ("2", 7, LENGTH)]
