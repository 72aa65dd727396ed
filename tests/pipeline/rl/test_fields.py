"""The other outputs. The simulator's HTTP server writes its own replies, as a reference."""

import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO, control
from tests.support.simulators import Fault, read_output
from tokenway_pipeline.fleet import Role

PROMPT = list(range(10, 30))
LOGPROBS = {"return_logprob": True, "logprob_start_len": 2, "top_logprobs_num": 3}
MASK = {"return_sampling_mask": True}
FLAT_TOP = {"return_flat_raw_top_logprobs": True, "return_flat_raw_output_top_logprobs": True}
FLAT_MASK = {**MASK, "return_flat_raw_sampling_mask": True}
CASES = [
    ({"return_indexer_topk": True}, "indexer_topk"),
    (MASK, "output_token_sampling"),
    ({**MASK, "sampling_logprobs_mode": "support"}, "output_token_sampling"),
    (FLAT_MASK, "output_token_sampling"),
    ({**FLAT_MASK, "return_flat_raw_sampling_mask_b64": True}, "output_token_sampling"),
    (LOGPROBS, "put_to"),
    ({**LOGPROBS, **FLAT_TOP}, "put_to"),
    ({**LOGPROBS, **FLAT_TOP, "return_flat_raw_top_logprobs_b64": True}, "put_to"),
    ({"return_hidden_states": "last"}, "hidden_states"),
]


def generate(fields=(), **params):
    params = {"max_new_tokens": 4, "top_k": 5, **params}
    return {"input_ids": PROMPT, "sampling_params": params, **dict(fields)}


@pytest.fixture
async def reference(start):
    return await start(sim={"protocol": "http"})


async def test_every_kind_of_worker_gives_the_same_outputs(start, reference, protocol, layout):
    cluster = await start(layout, sim={"protocol": protocol}, strict_outputs=True)
    for fields, part_of_key in CASES:
        expected = (await reference.whole("/generate", generate(fields)))["meta_info"]
        meta = (await cluster.whole("/generate", generate(fields)))["meta_info"]
        keys = [key for key in expected if part_of_key in key]
        assert keys
        assert {key: meta.get(key) for key in keys} == {key: expected[key] for key in keys}


async def test_all_hidden_states_come_as_the_engine_writes_them(start, reference, layout):
    body = generate({"return_hidden_states": True})
    expected = (await reference.whole("/generate", body))["meta_info"]["hidden_states"]
    cluster = await start(layout)
    assert (await cluster.whole("/generate", body))["meta_info"]["hidden_states"] == expected
    assert (len(expected), len(expected[0])) == (4, len(PROMPT))


async def test_a_seed_is_carried_and_differs_for_each_sample(start, reference):
    cluster = await start()
    body = generate(sampling_seed=2**63 - 1, n=2)
    outputs = [reply["output_ids"] for reply in await cluster.whole("/generate", body)]
    assert outputs == [reply["output_ids"] for reply in await reference.whole("/generate", body)]
    assert outputs[0] != outputs[1]
    answer = await cluster.post(CHAT, {"messages": HELLO, "seed": 7, "max_tokens": 1})
    assert (cluster.worker.options[-1].seed, "X-Tokenway-Warning" in answer.headers) == (7, False)


async def test_chat_takes_ids_and_returns_meta_info(start, protocol, layout):
    cluster = await start(layout, sim={"protocol": protocol}, strict_outputs=True)
    asked = ["meta_info", "token_ids", "prompt_token_ids", "routed_experts", "indexer_topk"]
    body = {"messages": HELLO, "input_ids": PROMPT, "logprobs": True, "max_tokens": 3}
    body["n"] = 1 if (protocol, layout) == ("http", "pair") else 2  # The engine refuses more.
    reply = await cluster.whole(CHAT, body | {f"return_{name}": True for name in asked})
    for choice in reply["choices"]:
        meta = choice["meta_info"]
        assert choice["prompt_token_ids"] == PROMPT
        assert [entry[1] for entry in meta["output_token_logprobs"]] == choice["response_token_ids"]
        assert len(meta["routed_experts"]) == -(-22 * 4 * 2 * 4 // 3) * 4
        assert len(meta["indexer_topk"]) == -(-22 * 3 * 5 * 4 // 3) * 4


async def test_a_pair_of_http_workers_echoes_the_prompts_logprobs(start, reference):
    cluster = await start("pair", sim={"protocol": "http"})
    body = {"prompt": "one two three", "echo": True, "logprobs": 1, "max_tokens": 2}
    [expected] = (await reference.whole(COMPLETIONS, body))["choices"]
    assert (await cluster.whole(COMPLETIONS, body))["choices"] == [expected]
    events = await cluster.stream("/generate", generate(LOGPROBS))
    assert {len(event["meta_info"]["input_token_logprobs"]) for event in events} == {18}


async def test_stored_outputs_can_be_read_back(start, protocol, tmp_path, tokenizer):
    sim = {"protocol": protocol, "output_store_dir": tmp_path}
    cluster = await start(sim=sim, strict_outputs=True)
    script = tokenizer.encode("one STOP" + " two" * 50, add_special_tokens=False)
    fields = {"return_routed_experts": True, "return_outputs_via_store": True, "rid": "mine"}
    body = generate(fields, max_new_tokens=50, stop="STOP", **control(script=script))
    meta = (await cluster.whole("/generate", body))["meta_info"]

    ref = meta["output_store_ref"]
    assert ref["fields"] == {"routed_experts": {"dtype": "int32", "shape": [21, 4, 2]}}
    assert (meta["id"], "routed_experts" in meta) == ("mine", False)
    expected = cluster.worker.expected_rows("routed_experts", PROMPT + script[:2])[:-1]
    assert (read_output(ref, "routed_experts") == expected).all()


async def test_a_pair_refuses_the_store_by_name(start, protocol, tmp_path):
    cluster = await start("pair", sim={"protocol": protocol, "output_store_dir": tmp_path})
    fields = {"return_routed_experts": True, "return_outputs_via_store": True}
    answer = await cluster.post("/generate", generate(fields))
    assert (answer.status, answer.error["param"]) == (400, "return_outputs_via_store")


async def test_stock_workers_refuse_by_name_and_a_mixed_fleet_finds_one_that_can(start):
    cluster = await start(
        count=2, policy="round_robin", sim=[{"stock_protocol": True}, {"protocol": "http"}]
    )
    stock, http = cluster.workers
    for _ in range(4):
        assert (await cluster.whole("/generate", generate({"rid": "r"})))["meta_info"]["id"] == "r"
    assert (len(stock.requests), len(http.bodies)) == (2, 2)
    for fields in ({"return_routed_experts": True}, {"unheard_of": 1}, {"watermark": {"a": 1}}):
        await cluster.whole("/generate", generate(fields))
    assert (len(stock.requests), len(http.bodies)) == (2, 5)

    await cluster.call("DELETE", "/workers/" + cluster.router.registry.find(http.url).id)
    for field in ("return_routed_experts", "return_indexer_topk", "return_sampling_mask"):
        answer = await cluster.post("/generate", generate({field: True}))
        assert (answer.status, answer.error["param"]) == (400, field)
        assert "http://" in answer.error["message"]
    seeded = await cluster.post(CHAT, {"messages": HELLO, "seed": 1, "max_tokens": 1})
    assert seeded.headers["X-Tokenway-Warning"].startswith("seed: ")


async def test_the_halves_of_a_pair_speak_one_protocol(start):
    cluster = await start("pair", sim=[{"protocol": "http"}, {}])
    assert [member.worker.role for member in cluster.router.registry.members] == [*Role][1:]
    assert (await cluster.get("/readiness")).status == 503


@pytest.mark.parametrize(
    ("fault", "output", "needs_full_check"),
    [
        (Fault("drop_output"), "routed_experts", False),
        (Fault("short_rows"), "routed_experts", True),
        (Fault("short_logprobs"), "output_token_logprobs", True),
    ],
)
async def test_a_mismatch_is_counted_and_with_strict_outputs_a_502(
    start, protocol, caplog, fault, output, needs_full_check
):
    sim = {"protocol": protocol, "faults": [fault]}
    body = generate({"return_routed_experts": True, "return_logprob": True, "rid": "suspect"})
    lenient, strict = await start(sim=sim), await start(sim=sim, strict_outputs=True)

    await lenient.whole("/generate", body)
    is_seen = protocol == "grpc" or not needs_full_check
    assert await lenient.metric("tokenway_output_mismatches_total", output=output) == is_seen
    assert ("'suspect': mismatch in " + output in caplog.text) == is_seen

    answer = await strict.post("/generate", body)
    assert (answer.status, answer.error["param"]) == (502, output)
    *_, last = (await strict.post("/generate", {**body, "stream": True})).events
    assert last["error"]["param"] == output


async def test_a_worker_that_ignores_the_store_is_noticed(start):
    cluster = await start(sim={"protocol": "http"})
    fields = {"return_routed_experts": True, "return_outputs_via_store": True}
    await cluster.whole("/generate", generate(fields))
    assert await cluster.metric("tokenway_output_mismatches_total", output="output_store_ref") == 1
