import asyncio
import json

import grpc
import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO
from tests.support.replies import add_up_increments, without_varying
from tests.support.simulators import simulator, until
from tests.support.vllm_worker import CONTEXT, LIKELIEST, continuation, logprob_of, vllm_worker

PROMPT = [40, 41, 42, 43]


def asking(count=5, params=None, **fields):
    sampling = {"max_new_tokens": count, **(params or {})}
    return {"input_ids": PROMPT, "sampling_params": sampling, **fields}


def scored(tokens):
    return [[logprob_of(token), token, None] for token in tokens]


@pytest.fixture
def start_vllm(start, join, tiny_model):
    async def start_cluster(layout="single", count=1, server=None, **flags):
        cluster = await start(layout, count=0, **flags)
        for role in ["regular"] if layout == "single" else ["prefill", "decode"]:
            for _ in range(count):
                await join(cluster, vllm_worker(tiny_model, **(server or {})), role)
        return cluster

    return start_cluster


async def test_a_repetition_penalty_resumes_since_it_covers_the_prompt(start_vllm):
    cluster = await start_vllm(count=2, policy="round_robin")
    cluster.workers[0].trouble_after, cluster.workers[0].trouble = 2, grpc.StatusCode.UNAVAILABLE
    *_, last = await cluster.stream("/generate", asking(params={"repetition_penalty": 1.5}))
    assert (last["output_ids"], last["meta_info"]["resumed"]) == (continuation(PROMPT, 5), 1)
    assert cluster.workers[1].requests[-1].sampling_params.repetition_penalty == 1.5


async def test_ids_and_logprobs_arrive_once_each(start_vllm, layout, transport):
    cluster = await start_vllm(layout, grpc_transport=transport)
    body = asking(return_logprob=True, logprob_start_len=1, top_logprobs_num=2)
    reply = await cluster.whole("/generate", body)
    meta, ids = reply["meta_info"], continuation(PROMPT, 5)
    assert reply["output_ids"] == ids
    assert (meta["completion_tokens"], meta["cached_tokens"]) == (5, 1)
    assert meta["finish_reason"] == {"type": "length", "length": 5}
    assert meta["output_token_logprobs"] == scored(ids)
    assert meta["output_top_logprobs"] == [scored(LIKELIEST[:2])] * 5
    assert meta["input_token_logprobs"] == [[None, 41, None], *scored([42, 43])]
    assert meta["input_top_logprobs"] == [None, *[scored(LIKELIEST[:2])] * 2]
    events = await cluster.stream("/generate", body | {"incremental_streaming_output": True})
    assert without_varying(add_up_increments(events)) == without_varying(reply)
    assert await cluster.metric("tokenway_output_mismatches_total") == 0
    assert not any(worker.aborts for worker in cluster.workers)


async def test_every_sampling_parameter_is_carried(start_vllm):
    cluster = await start_vllm()
    same = {"temperature": 0.0, "min_p": 0.25, "frequency_penalty": 0.5, "presence_penalty": 1.5}
    same |= {"repetition_penalty": 1.25, "top_k": 7, "ignore_eos": True, "stop_token_ids": [9]}
    renamed = {"min_new_tokens": 2, "sampling_seed": 11, "logit_bias": {"8": -3}, "ebnf": "r"}
    await cluster.whole("/generate", asking(params=same | renamed))
    sent = cluster.worker.requests[-1].sampling_params
    assert {name: getattr(sent, name) for name in same} == same
    assert sent.HasField("temperature")
    assert (sent.min_tokens, sent.seed, dict(sent.logit_bias)) == (2, 11, {8: -3})
    assert (sent.grammar, sent.top_p) == ("r", 1)
    await cluster.whole(CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}})
    sent = cluster.worker.requests[-1].sampling_params
    assert (json.loads(sent.json_schema), sent.top_k, sent.top_p) == ({"type": "object"}, 0, 0.5)
    assert not any(map(sent.HasField, ["max_tokens", "seed", "logprobs", "prompt_logprobs"]))


@pytest.mark.parametrize("seed", [-1, 2**40])
async def test_each_sample_gets_a_seed_of_its_own_in_32_bits(start_vllm, seed):
    cluster = await start_vllm()
    for _ in range(2):
        await cluster.whole(COMPLETIONS, {"prompt": "a", "n": 3, "seed": seed})
    seeds = [request.sampling_params.seed for request in cluster.worker.requests]
    assert sorted(seeds[:3]) == sorted(set(seeds[3:]))
    assert min(seeds) > 0


async def test_a_prompt_can_be_scored_alone(start_vllm, layout):
    cluster = await start_vllm(layout)
    reply = await cluster.whole("/generate", asking(0, return_logprob=True, logprob_start_len=0))
    meta = reply["meta_info"]
    assert (reply["output_ids"], meta["output_token_logprobs"]) == ([], [])
    assert meta["input_token_logprobs"] == [[None, 40, None], *scored(PROMPT[1:])]


async def test_limits_are_those_of_the_engine(start_vllm):
    cluster = await start_vllm()
    body = {"messages": HELLO, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
    (choice,) = (await cluster.whole(CHAT, body))["choices"]
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 20
    await cluster.whole("/generate", {"input_ids": [5] * (CONTEXT - 1)})
    assert (await cluster.post("/generate", {"input_ids": [5] * CONTEXT})).status == 400


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("return_routed_experts", asking(return_routed_experts=True)),
        ("return_hidden_states", asking(return_hidden_states=True)),
        ("token_ids_logprob", asking(return_logprob=True, token_ids_logprob=[5])),
        ("sampling_params.custom_params", asking(params={"custom_params": {"a": 1}})),
        ("sampling_params.stream_interval", asking(params={"stream_interval": 4}, stream=True)),
        ("lora_path", asking(lora_path="tuned")),
    ],
)
async def test_what_the_protocol_lacks_is_refused_by_name(start_vllm, field, body):
    cluster = await start_vllm()
    answer = await cluster.post("/generate", body)
    assert (answer.status, answer.error["param"], cluster.worker.requests) == (400, field, [])


async def test_an_abort_keeps_the_tokens_so_far(start_vllm, layout):
    cluster = await start_vllm(layout)
    cluster.worker.trouble_after = 3
    running = asyncio.create_task(cluster.whole("/generate", asking(rid="mine")))
    await until(lambda: cluster.worker.running)
    await cluster.whole("/abort_request", {"rid": "mine"})
    reply = await running
    assert reply["output_ids"] == continuation(PROMPT, 3)
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert cluster.worker.aborts == [cluster.worker.requests[0].request_id]


@pytest.mark.parametrize("trouble", [grpc.StatusCode.INTERNAL, "error"])
async def test_another_worker_goes_on_where_one_failed(start_vllm, layout, trouble):
    cluster = await start_vllm(layout, count=2, policy="round_robin")
    failing, sound = cluster.workers[-2:]
    failing.trouble_after, failing.trouble = 2, trouble
    events = await cluster.stream("/generate", asking(return_logprob=True))
    assert events[-1]["meta_info"]["output_token_logprobs"] == scored(continuation(PROMPT, 5))
    assert sound.requests[0].tokenized.input_ids == PROMPT + continuation(PROMPT, 2)


async def test_a_slow_reader_holds_back_decode(start_vllm):
    cluster = await start_vllm("pair", grpc_transport="grpcio")
    body = asking(400, return_logprob=True, top_logprobs_num=20, stream=True)
    async with cluster.session.post(cluster.url + "/generate", json=body) as response:
        await cluster.whole("/generate", body | {"stream": False})
        await cluster.whole("/generate", body | {"stream": False})
        assert cluster.router.registry.members[1].load == 1
        assert (await response.read()).count(b'"output_top_logprobs"') >= 400


async def test_the_controls_reach_the_engine(start_vllm):
    cluster = await start_vllm()
    assert (await cluster.get("/workers")).json["workers"][0]["protocol"] == "vllm-grpc"
    await cluster.whole("/flush_cache", {})
    assert cluster.worker.flushes == 1
    assert (await cluster.get("/get_loads")).json["workers"][0]["load"] == 7
    assert "vllm_max_total_num_tokens{" in (await cluster.get("/engine_metrics")).text
    assert cluster.router.registry.members[0].worker.cache.capacity == 4096


async def test_nixl_hands_prefills_parameters_to_decode(start_vllm):
    cluster = await start_vllm("pair", server={"kv_connector": "NixlConnector"})
    prefill, decode = cluster.workers
    await cluster.whole("/generate", asking(params={"min_new_tokens": 3, "regex": "[a-z]+"}))
    assert prefill.transfer_params() == {"do_remote_decode": True, "do_remote_prefill": False}
    assert decode.transfer_params()["remote_request_id"] == prefill.requests[0].request_id
    sent = [worker.requests[0].sampling_params for worker in cluster.workers]
    assert [(s.max_tokens, s.min_tokens, s.regex) for s in sent] == [(1, 0, ""), (5, 3, "[a-z]+")]


@pytest.mark.parametrize(("ranks", "dp_aware"), [(1, False), (4, False), (4, True)])
async def test_mooncake_is_told_where_prefill_is(start, join, tiny_model, ranks, dp_aware):
    cluster = await start("pair", count=0, dp_aware=dp_aware)
    info = {"kv_connector": "MooncakeConnector", "data_parallel_size": ranks}
    starting = vllm_worker(tiny_model, kv_engine_id="p", **info)
    prefill = await join(cluster, starting, "prefill", bootstrap_port=9100)
    decode = await join(cluster, vllm_worker(tiny_model, kv_engine_id="d", **info), "decode")
    await cluster.whole("/generate", asking())
    sent = prefill.requests[0]
    assert sent.HasField("data_parallel_rank") == (ranks > 1)
    assert decode.requests[0].HasField("data_parallel_rank") == dp_aware
    assert decode.transfer_params() == {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "transfer_id": prefill.transfer_params()["transfer_id"],
        "remote_engine_id": f"p_dp{sent.data_parallel_rank}" if ranks > 1 else "p",
        "remote_bootstrap_addr": "http://127.0.0.1:9100",
    }


@pytest.mark.parametrize("ending", ["abort", "hang up", "stall"])
async def test_decode_never_starts_when_prefill_does_not_finish(start_vllm, ending):
    limits = {"first_token_timeout_secs": 0.1, "disable_retries": True}
    cluster = await start_vllm("pair", **(limits if ending == "stall" else {}))
    prefill, decode = cluster.workers
    prefill.trouble_after = 0
    running = asyncio.create_task(cluster.post("/generate", asking()))
    if ending == "stall":
        assert (await running).status == 504
        assert not cluster.router.registry.members[1].worker.health.failures
    else:
        await until(lambda: prefill.running)
    if ending == "abort":
        await cluster.whole("/abort_request", {"abort_all": True})
        assert (await running).json["meta_info"]["finish_reason"]["type"] == "abort"
    running.cancel()
    await until(lambda: prefill.aborts and not prefill.running)
    assert decode.requests == []


async def test_a_pair_is_of_one_engine_and_one_connector(start, join, tiny_model):
    cluster = await start("pair", count=0, policy="round_robin")
    nixl, mooncake = ({"kv_connector": f"{name}Connector"} for name in ("Nixl", "Mooncake"))
    prefill = await join(cluster, vllm_worker(tiny_model, **nixl), "prefill")
    sglang = await join(cluster, simulator(tiny_model, disaggregation_mode="decode"), "decode")
    other = await join(cluster, vllm_worker(tiny_model, **mooncake), "decode")
    assert (await cluster.get("/readiness")).status == 503
    assert "KV connector" in (await cluster.post("/generate", asking())).error["message"]
    decode = await join(cluster, vllm_worker(tiny_model, **nixl), "decode")
    await join(cluster, simulator(tiny_model, disaggregation_mode="prefill"), "prefill")
    for _ in range(4):
        await cluster.whole("/generate", asking())
    assert [len(w.requests) for w in (prefill, decode, sglang, other)] == [2, 2, 2, 0]


async def test_a_pooling_model_makes_embeddings_and_nothing_else(start_vllm):
    cluster = await start_vllm(server={"embeds": True})
    inputs = [PROMPT, [7] * CONTEXT]
    reply = await cluster.whole("/v1/embeddings", {"input": inputs, "dimensions": 3})
    # Vectors that were not of length 1 are only cut.
    assert [item["embedding"] for item in reply["data"]] == [continuation(i, 3) for i in inputs]
    refusal = await cluster.post("/generate", asking())
    assert (refusal.status, refusal.error["param"], cluster.worker.requests) == (400, "model", [])
