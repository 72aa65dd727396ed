"""SGLang's HTTP workers on the token path. The simulator's own replies are the reference."""

import asyncio
import json
import shutil
from base64 import b64decode

import pytest

from tests.pipeline.dialects.chat.support import MARKERS, TAGGED_CALL, TEMPLATE, TOOLS, saying
from tests.support.clusters import CHAT, HELLO, control
from tests.support.replies import without_varying
from tests.support.simulators import Fault, read_output
from tests.support.tiny_model import write_tiny_model
from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.run import Pipeline

PROMPT = list(range(10, 30))
HTTP = {"protocol": "http"}
EXPERTS = {"return_routed_experts": True}
CASES = [
    {},
    {"return_logprob": True, "logprob_start_len": 2, "top_logprobs_num": 3},
    {"return_logprob": True, "token_ids_logprob": [3, 5]},
    {"return_sampling_mask": True},
    {"return_sampling_mask": True, "sampling_logprobs_mode": "support"},
    *({**EXPERTS, "routed_experts_start_len": start} for start in (0, 7, len(PROMPT))),
    {"return_indexer_topk": True},
    {"return_hidden_states": True},
    {"return_hidden_states": "last"},
]
_ONLY_THE_ENGINES = {"reasoning_tokens", "num_retractions", "dp_rank"}


def generate(fields=(), **params):
    params = {"max_new_tokens": 6, "top_k": 5, **params}
    return {"input_ids": PROMPT, "sampling_params": params, **dict(fields)}


def comparable(reply):
    meta = without_varying(reply)["meta_info"]
    return {**reply, "meta_info": {key: meta[key] for key in meta.keys() - _ONLY_THE_ENGINES}}


def last_body(worker):
    return json.loads(worker.bodies[-1])


@pytest.fixture
def start_tokens(start):
    async def start_cluster(layout="single", sim=(), **flags):
        return await start(layout, sim=HTTP | dict(sim), tokenize_in_router=True, **flags)

    return start_cluster


@pytest.fixture
def needs_tokens(monkeypatch):
    """Until it is cleared, each request demands the token path, as a session's turn does."""
    run, demands = Pipeline.run, [True]

    def run_demanding(self, request, *others):
        return run(self, replace(request, needs_tokens=bool(demands)), *others)

    monkeypatch.setattr(Pipeline, "run", run_demanding)
    return demands


@pytest.mark.parametrize("incremental", [False, True])
async def test_every_output_is_the_engines_own(start, start_tokens, layout, incremental):
    reference = await start(sim=HTTP)
    sim = {"incremental_streaming_output": incremental}
    cluster = await start_tokens(layout, sim, strict_outputs=True)
    for fields in CASES:
        for length in (1, 6):
            body = generate(fields, max_new_tokens=length)
            expected = comparable(await reference.whole("/generate", body))
            if layout == "pair" and "token_ids_logprob" in fields:  # The engine drops this row.
                expected["meta_info"]["output_token_ids_logprobs"][0] = None
            assert comparable(await cluster.whole("/generate", body)) == expected, fields
            assert last_body(cluster.worker)["stream"] is True
            events = await cluster.stream("/generate", body)
            assert comparable(events[-1]) == expected, fields


async def test_a_prompt_is_scored_without_generating(start, start_tokens):
    body = generate({"return_logprob": True, "logprob_start_len": 0}, max_new_tokens=0)
    expected = await (await start(sim=HTTP)).whole("/generate", body)
    assert comparable(await (await start_tokens()).whole("/generate", body)) == comparable(expected)


async def test_an_older_decode_engines_rows_for_the_prompt_are_dropped(start_tokens):
    cluster = await start_tokens("pair", {"decode_repeats_prompt_rows": True}, strict_outputs=True)
    reply = await cluster.whole("/generate", generate({**EXPERTS, "routed_experts_start_len": 3}))
    rows = cluster.worker.expected_rows("routed_experts", PROMPT + reply["output_ids"])
    assert b64decode(reply["meta_info"]["routed_experts"]) == rows[3:-1].tobytes()


@pytest.mark.parametrize("fault", ["short_rows", "short_logprobs", "drop_output"])
async def test_an_output_that_falls_short_is_a_mismatch(start_tokens, fault):
    cluster = await start_tokens(sim={"faults": [Fault(fault)]}, strict_outputs=True)
    answer = await cluster.post("/generate", generate({**EXPERTS, "return_logprob": True}))
    assert (answer.status, answer.error["code"]) == (502, "output_mismatch")


@pytest.mark.parametrize(("defaults", "temperature"), [("model", 0.25), ("openai", 1.0)])
async def test_a_chat_carries_the_defaults_that_the_engine_would_give_it(
    start_tokens, tiny_model, tmp_path, defaults, temperature
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.25}')
    cluster = await start_tokens(sim={"sampling_defaults": defaults}, model=model)
    await cluster.whole(CHAT, {"messages": HELLO, "max_tokens": 1})
    assert last_body(cluster.worker)["sampling_params"]["temperature"] == temperature
    await cluster.whole("/generate", generate())
    assert last_body(cluster.worker)["sampling_params"]["temperature"] == 1.0


async def test_the_routers_parsers_serve_each_api(start_tokens, layout, tmp_path):
    model = write_tiny_model(tmp_path, template=TEMPLATE, extra_special=MARKERS)
    cluster = await start_tokens(layout, model=model)
    script, tool = saying(cluster, TAGGED_CALL), TOOLS[0]["function"]
    chat = await cluster.whole(CHAT, {"messages": HELLO, "tools": TOOLS, **script})
    [call] = chat["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Tromsø"}
    tools = [{"name": tool["name"], "input_schema": tool["parameters"]}]
    body = {"messages": HELLO, "tools": tools, "max_tokens": 200, **script}
    assert (await cluster.whole("/v1/messages", body))["content"][-1]["input"] == {"city": "Tromsø"}
    body = {"input": "Hello", "tools": [{"type": "function", **tool}], **script}
    response = await cluster.whole("/v1/responses", body)
    assert response["output"][-1]["arguments"] == call["function"]["arguments"]
    assert (await cluster.get(f"/v1/responses/{response['id']}")).json == response
    assert all("input_ids" in json.loads(body) for body in cluster.worker.bodies)


async def test_an_adapter_a_rank_and_a_salt_reach_the_worker(start_tokens):
    cluster = await start_tokens(sim={"lora_paths": ["sql=/a"], "dp_size": 2}, dp_aware=True)
    await cluster.whole(CHAT, {"model": "sql", "messages": HELLO, "cache_salt": "a", "seed": 0})
    body = last_body(cluster.worker)
    assert (body["lora_path"], body["cache_salt"], body["routed_dp_rank"]) == ("sql", "a", 0)
    assert body["sampling_params"]["sampling_seed"] == 0


async def test_only_what_takes_the_engines_own_server_is_relayed(start_tokens, tmp_path):
    cluster = await start_tokens(sim={"output_store_dir": tmp_path})
    chat = {"messages": HELLO, "max_tokens": 2}
    answer = await cluster.post(CHAT, {**chat, "unheard_of": 1})
    assert (answer.status, "input_ids" in last_body(cluster.worker)) == (200, True)
    answer = await cluster.post(CHAT, {**chat, "routed_dp_rank": 0})
    assert (answer.status, last_body(cluster.worker)["messages"]) == (200, HELLO)
    assert "routed_dp_rank: makes the router relay" in answer.headers["X-Tokenway-Warning"]
    body = generate({**EXPERTS, "return_outputs_via_store": True})
    ref = (await cluster.whole("/generate", body))["meta_info"]["output_store_ref"]
    assert len(read_output(ref, "routed_experts")) == len(PROMPT) + 5
    assert "stream" not in last_body(cluster.worker)


async def test_another_worker_goes_on_from_the_last_token(start_tokens, layout):
    cluster = await start_tokens(layout, count=2, policy="round_robin")
    body = generate({"return_logprob": True}, max_new_tokens=12)
    expected = await cluster.whole("/generate", body)
    cluster.worker.settings.faults = [Fault("truncate", after_tokens=5)]
    replies = [(await cluster.stream("/generate", body))[-1] for _ in range(2)]
    assert sum(reply["meta_info"].pop("resumed", 0) for reply in replies)
    assert [comparable(reply) for reply in replies] == [comparable(expected)] * 2


async def test_an_abort_keeps_the_tokens_that_were_not_yet_sent(start_tokens, layout):
    cluster = await start_tokens(layout, {"decode_step_seconds": 0.002}, strict_outputs=True)
    body = generate({"rid": "a", **EXPERTS}, max_new_tokens=400, ignore_eos=True)
    reply = asyncio.create_task(cluster.whole("/generate", body))
    while cluster.worker.tokens_generated < 10:
        await asyncio.sleep(0.002)
    await cluster.post("/abort_request", {"rid": "a"})
    meta = (await reply)["meta_info"]
    assert (meta["finish_reason"]["type"], meta["completion_tokens"] >= 10) == ("abort", True)
    assert meta["routed_experts"]


async def test_only_an_unfinished_request_is_aborted(start_tokens):
    cluster = await start_tokens(sim={"decode_step_seconds": 0.002, "mean_reply_tokens": 20})
    reply = await cluster.whole("/generate", generate(max_new_tokens=300))
    assert (reply["meta_info"]["finish_reason"]["type"], cluster.worker.aborts) == ("stop", [])
    stop = reply["text"][2:4]
    reply = await cluster.whole(
        "/generate", generate(max_new_tokens=300, stop=stop, ignore_eos=True)
    )
    assert reply["meta_info"]["finish_reason"]["matched"] == stop
    await cluster.until_idle()
    assert cluster.worker.tokens_generated < 200
    assert last_body(cluster.worker)["sampling_params"]["stop"] == [stop]
    assert not cluster.worker.aborts


async def test_an_engines_refusal_comes_in_the_clients_terms(start_tokens):
    cluster = await start_tokens()
    fault = {"kind": "refuse", "code": "INVALID_ARGUMENT", "message": "no such thing"}
    answer = await cluster.post(CHAT, {"messages": HELLO, **control(fault=fault)})
    assert (answer.status, answer.error["code"]) == (400, "worker_refused")
    assert "no such thing" in answer.error["message"]


async def test_the_tokenizer_is_loaded_for_the_first_request_that_needs_it(start, needs_tokens):
    cluster = await start(sim=HTTP)
    [pool] = cluster.router.registry.pools.values()
    assert (pool.model, pool.token_workers) == (None, [])
    chat = {"messages": HELLO, "max_tokens": 2}
    await cluster.whole(CHAT, chat)
    assert "input_ids" in last_body(cluster.worker)
    answer = await cluster.post(CHAT, {**chat, "stop_regex": "x+y"})
    assert (answer.status, answer.error["param"]) == (400, "stop_regex")
    needs_tokens.clear()
    await cluster.whole(CHAT, chat)
    assert "messages" in last_body(cluster.worker)


async def test_a_worker_that_joins_later_takes_samples_too(start, needs_tokens):
    cluster, late = await start(sim=HTTP), (await start(sim=HTTP)).worker
    await cluster.whole("/generate", generate())
    await cluster.post("/workers", {"url": late.url})
    await cluster.post("/remove_worker", {"url": cluster.worker.url})
    async with asyncio.timeout(10):
        while (await cluster.post("/generate", generate())).status != 200:
            await asyncio.sleep(0.01)
    assert last_body(late)["stream"] is True


async def test_a_missing_tokenizer_fails_only_those_that_need_it(start, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    cluster = await start(sim=HTTP, model=model)
    model.rename(tmp_path / "away")
    registry = cluster.router.registry
    [pool] = registry.pools.values()
    with pytest.raises(TokenwayError, match="cannot be loaded; give --tokenizer-path"):
        await registry.load_model(pool)
    await cluster.whole("/generate", generate())
    (tmp_path / "away").rename(model)
    assert await registry.load_model(pool) is pool.model is not None


@pytest.mark.parametrize("flag", [False, True])
async def test_a_mixed_pool_uses_both_workers(start, flag):
    cluster = await start(count=2, sim=[{}, HTTP], policy="round_robin", tokenize_in_router=flag)
    for _ in range(4):
        await cluster.whole(CHAT, {"messages": HELLO, "max_tokens": 1})
    assert [("input_ids" in json.loads(body)) for body in cluster.worker.bodies] == [flag] * 2
