"""A long whole reply's messages are put by and read together, and however it ends none is lost."""

import asyncio

import pytest

from tests.support.clusters import control
from tests.support.peers import eventually
from tests.support.replies import without_varying
from tests.support.simulators import Fault

PROMPT = [5, 6]
# The first token comes alone, and three messages of 128 follow it.
SENT = 385
FAST = {"policy": "round_robin", "retry_initial_backoff_ms": 1}


def rollout(tokens=500, **params):
    params = {"max_new_tokens": tokens, **params}
    return {"input_ids": PROMPT, "return_logprob": True, "rid": "it", "sampling_params": params}


def completion_tokens(cluster):
    return cluster.metric("tokenway_tokens_total", kind="completion")


async def start_to_hang(cluster, worker, body):
    """Returns once the router has counted the tokens that it has not read."""
    before = await completion_tokens(cluster)
    worker.settings.faults = [Fault("hang", after_tokens=SENT)]
    reply = asyncio.create_task(cluster.post("/generate", body))

    async def has_counted_them():
        return await completion_tokens(cluster) == before + SENT

    await eventually(has_counted_them)
    return reply


@pytest.mark.parametrize("with_logprobs", [True, False])
async def test_the_reply_is_that_of_messages_read_one_by_one(start, layout, with_logprobs):
    cluster = await start(layout)
    asked = {"return_logprob": with_logprobs, "return_routed_experts": True}
    one_by_one = await cluster.whole("/generate", rollout(2400, stream_interval=50) | asked)
    together = await cluster.whole("/generate", rollout(2400) | asked)
    assert len(together["output_ids"]) == 2400
    assert without_varying(together) == without_varying(one_by_one)
    assert await completion_tokens(cluster) == 4800


@pytest.mark.parametrize("kind", ["fail", "truncate", "hang", "removal"])
async def test_another_worker_goes_on_from_the_last_token_that_came(start, kind):
    flags = {"inter_token_timeout_secs": 0.5} if kind == "hang" else {}
    cluster = await start(count=2, **FAST, **flags)
    body = rollout(stream_interval=128)
    expected = without_varying(await cluster.whole("/generate", body))
    second, first = sorted(cluster.workers, key=lambda worker: -len(worker.requests))
    if kind == "removal":
        running = await start_to_hang(cluster, first, body)
        await cluster.call(
            "DELETE", f"/workers/{cluster.router.registry.find(first.url).id}?force=true"
        )
        reply = (await running).json
    else:
        first.settings.faults = [Fault(kind, after_tokens=SENT)]
        reply = await cluster.whole("/generate", body)
    assert reply["meta_info"].pop("resumed") == 1
    assert without_varying(reply) == expected
    assert len(second.requests[-1].tokenized.input_ids) == len(PROMPT) + SENT


@pytest.mark.parametrize("is_stock", [False, True])
async def test_an_abort_returns_them(start, is_stock):
    cluster = await start(sim={"stock_protocol": is_stock})
    expected = await cluster.whole("/generate", rollout(SENT))
    running = await start_to_hang(cluster, cluster.worker, rollout())
    await cluster.whole("/abort_request", {"rid": "it"})
    reply = (await running).json
    meta, logprobs = reply["meta_info"], expected["meta_info"]["output_token_logprobs"]
    assert (reply["text"], meta["finish_reason"]["type"]) == (expected["text"], "abort")
    assert meta["output_token_logprobs"] == logprobs


async def test_they_are_counted_when_the_client_hangs_up(start):
    cluster = await start()
    (await start_to_hang(cluster, cluster.worker, rollout())).cancel()
    await cluster.until_idle()
    assert await completion_tokens(cluster) == SENT


async def test_a_stop_that_the_engine_does_not_know_is_found_in_its_own_message(start):
    cluster = await start()
    script = control(
        script=[70] * 200 + [71] + [70] * 200, fault={"kind": "hang", "after_tokens": SENT}
    )
    body = rollout(ignore_eos=True, stop_token_ids=[71], **script)
    reply = await asyncio.wait_for(cluster.whole("/generate", body), 20)
    assert reply["output_ids"] == [70] * 200 + [71]


async def test_an_id_outside_the_vocabulary_is_refused_among_them_too(start, tiny_model):
    # The second worker has a far larger vocabulary than the model's.
    sims = [{"served_model_name": "a"}, {"served_model_name": "a", "vocab_size": 10**5}]
    flags = {"model_path": str(tiny_model), "strict_outputs": True, **FAST}
    cluster = await start(count=2, sim=sims, **flags)
    await cluster.whole("/generate", rollout(1))
    script = control(script=[70] * 200 + [99_000] + [70] * 200)
    answer = await cluster.post("/generate", rollout(**script))
    assert (answer.status, answer.error["code"]) == (502, "output_mismatch")
