"""llama.cpp's server and vLLM's, against the embedded model."""

import asyncio

import openai
import pytest

from lib.engine_checks import engines
from tests.support.clusters import CHAT, COMPLETIONS, parse_events

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"prompt": "1, 2, 3,", "max_tokens": 1000, "ignore_eos": True, "rid": "mine"}


@pytest.fixture(scope="module", params=["llama_cpp", "vllm"])
def server(request):
    return request.param


@pytest.fixture(scope="module")
def url(server, tmp_path_factory):
    logs = tmp_path_factory.mktemp(server)
    with engines.vllm("http", logs) if server == "vllm" else engines.llama_cpp(logs) as url:
        yield url


@pytest.fixture
async def cluster(route_to, url):
    return await route_to(url)


async def until_running(cluster, count, seconds):
    async with asyncio.timeout(seconds):
        while True:
            (worker,) = (await cluster.get("/get_loads")).json["workers"]
            if worker["ranks"][0]["num_running_reqs"] == count:
                return
            # llama.cpp looks for a closed connection only after a second without any result.
            await asyncio.sleep(1.5)


async def test_the_worker_describes_itself(cluster, server):
    (worker,) = (await cluster.get("/workers")).json["workers"]
    assert (worker["protocol"], worker["model_id"]) == ("openai-http", engines.MODEL)
    assert (await cluster.get("/v1/models")).json["data"][0]["max_model_len"] == engines.CONTEXT
    assert f"\n{server.replace('_', '')}_" in (await cluster.get("/engine_metrics")).text
    assert (await cluster.post("/flush_cache")).status == (200 if server == "vllm" else 502)


async def test_openais_client_gets_the_references_answer(cluster, reference):
    body = {"model": "any", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    expected = await reference.whole(CHAT, body | {"logprobs": True})
    (choice,) = expected["choices"]
    async with openai.AsyncOpenAI(base_url=cluster.url + "/v1", api_key="none") as client:
        whole = await client.chat.completions.create(**body, logprobs=True, top_logprobs=1)
        events = [e async for e in await client.chat.completions.create(**body, stream=True)]
    text = "".join(event.choices[0].delta.content or "" for event in events if event.choices)
    assert whole.choices[0].message.content == text == choice["message"]["content"]
    assert whole.usage.prompt_tokens == expected["usage"]["prompt_tokens"]
    first = choice["logprobs"]["content"][0]["logprob"]
    assert whole.choices[0].logprobs.content[0].logprob == pytest.approx(first, abs=0.02)


async def test_several_samples_of_a_completion(cluster, reference):
    body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 3}
    (expected,) = (await reference.whole(COMPLETIONS, body))["choices"]
    choices = (await cluster.whole(COMPLETIONS, body | {"n": 2, "temperature": 1, "top_k": 1}))[
        "choices"
    ]
    assert [choice["text"] for choice in choices] == [expected["text"]] * 2


async def test_fields_are_honoured_refused_or_warned_about(cluster, server):
    assert (await cluster.post("/generate", {"text": "a"})).error["param"] == "/generate"
    body = {"messages": QUESTION, "max_tokens": 2}
    assert (await cluster.post(CHAT, body | {"regex": "a"})).error["param"] == "regex"
    if server == "vllm":
        (choice,) = (await cluster.whole(CHAT, body | {"return_token_ids": True}))["choices"]
        assert len(choice["token_ids"]) == 2
    answer = await cluster.post(CHAT, body | {"min_tokens": 2})
    assert (answer.status, "X-Tokenway-Warning" in answer.headers) == (200, server != "vllm")
    assert (await cluster.post(COMPLETIONS, {"prompt": "a " * 2000})).status == 400


@pytest.mark.parametrize("stream", [False, True])
async def test_an_abort_stops_the_engine(cluster, stream):
    running = asyncio.create_task(cluster.post(COMPLETIONS, ENDLESS | {"stream": stream}))
    await until_running(cluster, 1, seconds=60)
    await cluster.whole("/abort_request", {"rid": "mine"})
    answer = await running
    last = parse_events(answer.text)[-2] if stream else answer.json
    assert last["choices"][0]["finish_reason"] == "abort"
    await until_running(cluster, 0, seconds=10)
