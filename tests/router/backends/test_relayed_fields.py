"""A relayed field goes to an HTTP worker that reads it, or is refused."""

import json

from tests.router.backends.test_openai_workers import WARNING, plain_worker
from tests.support.clusters import CHAT, COMPLETIONS, HELLO

ASK = {"messages": HELLO, "max_tokens": 1}
COMPLETE = {"prompt": "Hi", "max_tokens": 1}
VLLM_ONLY = {
    "structured_outputs": {"regex": "a"},
    "guided_json": {"type": "object"},
    "allowed_token_ids": [5],
    "bad_words": ["no"],
    "prompt_logprobs": 0,
    "add_special_tokens": True,
    "include_stop_str_in_output": True,
    "add_generation_prompt": False,
}
SGLANG_ONLY = {"custom_params": {"a": 1}, "no_stop_trim": True, "thinking": {"type": "disabled"}}
NO_ENGINE = {"functions": [{"name": "f"}], "json_schema": "{}", "modalities": ["audio"]}


async def check_refused(cluster, fields, path=CHAT, body=ASK):
    for name, value in fields.items():
        answer = await cluster.post(path, body | {name: value})
        assert (answer.status, answer.error["param"]) == (400, name)
    assert not cluster.worker.bodies


async def test_sglang_gets_no_field_that_it_would_drop(start):
    cluster = await start(sim={"protocol": "http"})
    await check_refused(cluster, VLLM_ONLY | NO_ENGINE)
    await check_refused(cluster, {"suffix": "z", "best_of": 3}, COMPLETIONS, COMPLETE)
    await check_refused(cluster, {"guided_regex": "a"}, "/generate", {"text": "Hi"})
    answer = await cluster.post(CHAT, ASK | {"bad_words": [], "verbosity": "low"})
    assert (answer.status, answer.headers[WARNING].partition(":")[0]) == (200, "verbosity")
    fields = {"max_completion_tokens": 3, "ignore_eos": True, "n": 2, "best_of": 2}
    reply = await cluster.whole(COMPLETIONS, COMPLETE | fields)
    assert reply["usage"]["completion_tokens"] == 6


async def test_vllm_gets_no_field_that_it_would_drop(start, join):
    cluster = await start(count=0)
    vllm = await join(cluster, plain_worker())
    await check_refused(cluster, SGLANG_ONLY | NO_ENGINE)
    await check_refused(cluster, {"embed_overrides": [[1]]}, "/v1/embeddings", {"input": "a"})
    fields = {"guided_choice": ["a"], "enable_thinking": False, "chat_template_kwargs": {"x": 1}}
    await cluster.whole(CHAT, ASK | fields)
    sent = json.loads(vllm.bodies[-1])
    assert (sent["guided_choice"], sent["structured_outputs"]) == (["a"], {"choice": ["a"]})
    assert sent["chat_template_kwargs"] == {"enable_thinking": False, "x": 1}


async def test_in_a_pool_of_both_a_field_chooses_its_engine(start, join):
    cluster = await start(sim={"protocol": "http", "served_model_name": "base"})
    sglang, vllm = cluster.worker, await join(cluster, plain_worker())
    for name, value in VLLM_ONLY.items():
        await cluster.whole(CHAT, ASK | {name: value})
    assert (len(sglang.bodies), len(vllm.bodies)) == (0, len(VLLM_ONLY))
    for name, value in SGLANG_ONLY.items():
        await cluster.whole(CHAT, ASK | {name: value})
    assert (len(sglang.bodies), len(vllm.bodies)) == (len(SGLANG_ONLY), len(VLLM_ONLY))


async def test_another_server_gets_them_with_a_warning(start, join):
    cluster = await start(count=0)
    worker = await join(cluster, plain_worker("llamacpp"))
    answer = await cluster.post(CHAT, ASK | {"bad_words": ["no"]})
    assert answer.headers[WARNING].startswith("bad_words: passed on")
    assert json.loads(worker.bodies[-1])["bad_words"] == ["no"]
