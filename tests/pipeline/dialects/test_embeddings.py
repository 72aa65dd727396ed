"""Embeddings from gRPC workers. An HTTP worker, which writes its own reply, is the reference."""

import asyncio
import base64
import math
import struct

import openai
import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO
from tests.support.routing import EXPLAIN, legs
from tests.support.simulators import Fault

PATH = "/v1/embeddings"
EMBEDS = {"is_embedding": True, "context_length": 64}
HTTP = EMBEDS | {"protocol": "http"}
TEXTS = ["a cat", "the dog barks", "a cat"]


def vectors(reply):
    assert [item["index"] for item in reply["data"]] == list(range(len(reply["data"])))
    return [item["embedding"] for item in reply["data"]]


async def test_the_openai_client_gets_what_an_http_worker_gives(start, transport, tokenizer):
    cluster = await start(count=2, sim=EMBEDS, grpc_transport=transport)
    reference = await start(sim=HTTP)
    ids = [tokenizer.encode(text, add_special_tokens=True) for text in TEXTS]
    async with openai.AsyncOpenAI(base_url=cluster.url + "/v1", api_key="-") as client:
        for given in TEXTS[0], TEXTS, ids[0], ids:
            for options in {}, {"encoding_format": "float"}, {"dimensions": 3}:
                asked = {"model": "any", "input": given, **options}
                reply = await client.embeddings.create(**asked)
                expected = await reference.whole(PATH, asked)
                for item, vector in zip(reply.data, vectors(expected), strict=True):
                    assert item.embedding == pytest.approx(vector, abs=1e-6)
                    assert math.hypot(*item.embedding) == pytest.approx(1)
                assert (reply.model, reply.usage.model_dump()) == ("any", expected["usage"])
    await cluster.until_idle()


async def test_base64_holds_the_same_floats_and_the_tokens_are_counted(start, tokenizer):
    cluster = await start(sim=EMBEDS)
    floats = vectors(await cluster.whole(PATH, {"input": TEXTS, "user": "u", "dimensions": None}))
    packed = vectors(await cluster.whole(PATH, {"input": TEXTS, "encoding_format": "base64"}))
    assert [list(struct.unpack("<8f", base64.b64decode(one))) for one in packed] == floats
    assert floats[0] == floats[2] != floats[1]
    tokens = sum(len(tokenizer.encode(text, add_special_tokens=True)) for text in TEXTS)
    assert await cluster.metric("tokenway_tokens_total", kind="prompt") == 2 * tokens
    assert await cluster.metric("tokenway_requests_total", route=PATH, status="200") == 2


async def test_bad_input_is_named(start):
    cluster = await start(sim=EMBEDS)
    for body, field in [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", ""]}, "input[1]"),
        ({"input": [[1], [10**6]]}, "input[1]"),
        ({"input": [5] * 64}, "input"),
        ({"input": [{"image": "a.png"}]}, "input"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "dimensions": 9}, "dimensions"),
        ({"input": "a", "truncate_prompt_tokens": 8}, "truncate_prompt_tokens"),
        ({"input": "a", "lora_path": "red"}, "lora_path"),
        ({"input": ["a", "b"], "rid": ["one"]}, "rid"),
    ]:
        answer = await cluster.post(PATH, body)
        assert (answer.status, answer.error["param"]) == (400, field), body


async def test_each_kind_of_model_refuses_the_other_task(start, single):
    refusal = await single.post(PATH, {"input": "a"})
    assert (refusal.status, "a generation model" in refusal.error["message"]) == (400, True)
    asked = {"/generate": {"text": "a"}, CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "a"}}
    for sim in EMBEDS, HTTP:
        cluster = await start(sim=sim)
        for path, body in asked.items():
            refusal = await cluster.post(path, body)
            assert (refusal.status, "an embedding model" in refusal.error["message"]) == (400, True)
        assert cluster.worker.requests == cluster.worker.bodies == []


async def test_one_model_can_have_workers_for_each_task(start):
    cluster = await start(
        count=4, sim=[{}, {"protocol": "http"}, EMBEDS, HTTP], policy="round_robin"
    )
    urls = [worker.url for worker in cluster.workers]

    async def served_by(path, body):
        answers = [await cluster.post(path, body, headers=EXPLAIN) for _ in range(6)]
        return {legs(answer)[0]["worker"] for answer in answers}

    assert await served_by(PATH, {"input": "a"}) == set(urls[2:])
    assert await served_by(COMPLETIONS, {"prompt": "a"}) == set(urls[:2])


async def test_a_failed_input_is_tried_on_another_worker(start):
    cluster = await start(count=2, sim=EMBEDS, policy="round_robin", retry_initial_backoff_ms=1)
    expected = await cluster.whole(PATH, {"input": TEXTS})
    cluster.workers[0].settings.faults = [Fault("refuse")]
    assert await cluster.whole(PATH, {"input": TEXTS}) == expected
    assert await cluster.metric("tokenway_retries_total", kind="restart") >= 1


async def test_the_vector_of_another_input_is_never_passed_on(start, monkeypatch):
    """SGLang answers an input that it gives up on with the vector of one token."""
    cluster = await start(sim=EMBEDS, retry_initial_backoff_ms=1)
    worker = cluster.worker._serving.worker
    generate = worker.generate
    monkeypatch.setattr(worker, "generate", lambda job: generate(one_token(job)))
    answer = await cluster.post(PATH, {"input": [5, 6, 7]})
    assert (answer.status, "1 of the input's 3" in answer.error["message"]) == (502, True)


def one_token(job):
    del job.prompt[1:]
    job.extras.row_starts["hidden_states"] = 0
    return job


@pytest.mark.parametrize("ending", ["abort", "hang-up"])
async def test_an_early_end_frees_the_worker(start, ending):
    cluster = await start(sim=EMBEDS | {"prefill_tokens_per_second": 0.01})
    request = asyncio.create_task(cluster.post(PATH, {"input": TEXTS, "rid": "mine"}))
    await cluster.worker.until_running(3)
    if ending == "abort":
        await cluster.post("/abort_request", {"rid": "mine"})
        answer = await request
        assert (answer.status, answer.error["code"]) == (400, "aborted")
    else:
        request.cancel()
    await cluster.until_idle()
