"""vLLM over gRPC, alone and as a NIXL pair, against the embedded model."""

import asyncio
import json
import re

import pytest

from lib.engine_checks import engines
from tests.support.clusters import CHAT, COMPLETIONS, parse_events
from tests.support.replies import add_up_chat
from tests.support.simulators import until
from tokenway_pipeline.fleet.kv_events import Stored

STORY = (
    "Once upon a time, in a village between the mountains and the sea, there lived a baker. " * 4
)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module", params=["single", "pair"])
def urls(request, tmp_path_factory):
    def start(role):
        connector = role and {"kv_connector": "NixlConnector", "kv_role": role}
        return engines.vllm("grpc", tmp_path_factory.mktemp(role or "vllm"), connector=connector)

    if request.param == "single":
        with start(None) as url:
            yield [url]
    else:
        with start("kv_producer") as prefill, start("kv_consumer") as decode:
            yield [prefill, decode]


@pytest.fixture
async def cluster(route_to, urls):
    return await route_to(*urls)


def greedy(text, count, **params):
    return {"text": text, "sampling_params": {"temperature": 0, "max_new_tokens": count, **params}}


def close_to(entries):
    return [[pytest.approx(value, abs=2e-3), token, text] for value, token, text in entries]


@pytest.mark.parametrize("count", [0, 6])
async def test_ids_and_logprobs_are_the_references(cluster, reference, count):
    scoring = {"return_logprob": True, "logprob_start_len": 50, "top_logprobs_num": 3}
    body = greedy(STORY, count) | scoring
    reply, expected = (
        await cluster.whole("/generate", body),
        await reference.whole("/generate", body),
    )
    assert (reply["text"], reply["output_ids"]) == (expected["text"], expected["output_ids"])
    meta, expected = reply["meta_info"], expected["meta_info"]
    assert meta["finish_reason"] == expected["finish_reason"]
    for side in ("input", "output"):
        assert meta[f"{side}_token_logprobs"] == close_to(expected[f"{side}_token_logprobs"])
        rows = [row and close_to(row) for row in expected[f"{side}_top_logprobs"]]
        assert meta[f"{side}_top_logprobs"] == rows


async def test_the_top_logprobs_leave_out_an_unlikely_token(cluster, reference):
    body = greedy("The capital of France is", 1, logit_bias={"5000": 100})
    body |= {"return_logprob": True}
    meta = (await cluster.whole("/generate", body | {"top_logprobs_num": 3}))["meta_info"]
    del body["sampling_params"]["logit_bias"]
    expected = (await reference.whole("/generate", body | {"top_logprobs_num": 3}))["meta_info"]
    assert meta["output_token_logprobs"][0][1] == 5000
    assert meta["output_top_logprobs"] == [close_to(expected["output_top_logprobs"][0])]
    meta = (await cluster.whole("/generate", body | {"top_logprobs_num": 20}))["meta_info"]
    assert len(meta["output_top_logprobs"][0]) == 20


@pytest.mark.parametrize("fields", [{}, {"stop": " is"}, {"min_tokens": 10}], ids=str)
async def test_a_chat_ends_where_the_references_does(cluster, reference, fields):
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 12, **fields}
    expected = (await reference.whole(CHAT, body))["choices"]
    assert (await cluster.whole(CHAT, body))["choices"] == expected
    assert add_up_chat(await cluster.stream(CHAT, body)) == expected


async def test_a_seed_repeats_each_of_several_samples(cluster):
    body = {"prompt": "Dear", "temperature": 1.5, "top_k": 50, "max_tokens": 5, "n": 2, "seed": -1}
    first, second = [(await cluster.whole(COMPLETIONS, body))["choices"] for _ in range(2)]
    assert first == second
    assert first[0]["text"] != first[1]["text"]


async def test_constraints_are_obeyed(cluster):
    async def text(**constraint):
        return (await cluster.whole("/generate", greedy("Say:", 24, **constraint)))["text"]

    assert re.fullmatch(r"\d{3}", await text(regex=r"\d{3}"))
    assert await text(ebnf='root ::= "left" | "right"') in ("left", "right")
    schema = {"type": "object", "properties": {"city": {"const": "Paris"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "look_up", "parameters": schema}}
    assert json.loads(await text(json_schema=schema)) == {"city": "Paris"}
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 48, "tools": [tool]}
    body |= {"tool_choice": {"type": "function", "function": {"name": "look_up"}}}
    (call,) = (await cluster.whole(CHAT, body))["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}


async def test_the_engines_refusal_reaches_the_client(cluster):
    answer = await cluster.post("/generate", greedy("a", 1, temperature=3))
    assert (answer.status, "temperature" in answer.error["message"]) == (400, True)


async def test_an_abort_keeps_the_tokens_so_far(cluster, reference):
    body = greedy("Count: 1, 2,", 900, ignore_eos=True) | {"rid": "mine", "stream": True}
    async with cluster.session.post(cluster.url + "/generate", json=body) as response:
        await response.content.readuntil(b"\n\n")
        await cluster.whole("/abort_request", {"rid": "mine"})
        *_, last, _ = parse_events((await response.content.read()).decode())
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    expected = await reference.whole("/generate", greedy("Count: 1, 2,", len(last["output_ids"])))
    assert last["output_ids"] == expected["output_ids"]


async def test_the_cache_is_used_reported_and_flushed(cluster):
    async def cached_tokens():
        reply = await cluster.whole("/generate", greedy("Again. " + STORY, 2))
        return reply["meta_info"]["cached_tokens"]

    batches, first = [], cluster.router.registry.members[0]
    following = asyncio.create_task(first.adapter.follow_kv_events(batches.append))
    assert [await cached_tokens(), await cached_tokens()] == [0, 64]
    # Prefill holds its blocks until it hears that decode has read them.
    async with asyncio.timeout(60):
        while (await cluster.post("/flush_cache")).status != 200:
            await asyncio.sleep(0.5)
    assert await cached_tokens() == 0
    await until(lambda: any(isinstance(e, Stored) for batch in batches for e in batch.events))
    following.cancel()


async def test_decode_takes_the_cache_from_prefill(cluster, urls, tmp_path_factory):
    """Without the transfer it would run the prompt again, and give the same reply."""
    if len(urls) == 1:
        pytest.skip("it takes a pair")
    await cluster.whole("/generate", greedy("Moved. " + STORY, 2))
    log = tmp_path_factory.getbasetemp() / "kv_consumer0/engine.log"
    async with asyncio.timeout(60):
        while not re.search("Num successful transfers=[1-9]", log.read_text()):
            await asyncio.sleep(0.5)
    assert not re.search("Num failed transfers=[1-9]", log.read_text())


async def test_the_worker_describes_itself(cluster):
    workers = (await cluster.get("/workers")).json["workers"]
    assert {(w["protocol"], w["model_id"]) for w in workers} == {("vllm-grpc", engines.MODEL)}
    assert (await cluster.get("/get_model_info")).json["max_context_length"] == engines.CONTEXT
    assert "vllm_num_running_reqs" in (await cluster.get("/engine_metrics")).text
    member = cluster.router.registry.members[0]
    assert member.worker.profile.cache_tokens > engines.CONTEXT
    assert b"tokenizer.json" in await member.adapter.tokenizer_archive()
