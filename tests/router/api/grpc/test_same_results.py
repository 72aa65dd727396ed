"""Both doors give the same results, over every kind of worker, whole and streamed."""

import json
import math
from base64 import b64decode

import numpy as np
import pytest

from tests.pipeline.dialects.chat.support import (
    CALL,
    MARKERS,
    SCHEMA,
    TAGGED_CALL,
    TEMPLATE,
    last_prompt,
    saying,
)
from tests.router.api.grpc.support import ask, chat, generate
from tests.support.clusters import CHAT, HELLO
from tests.support.tiny_model import write_tiny_model
from tokenway.v1 import inference_pb2 as pb

PROMPT = list(range(10, 30))
EVERYTHING = {
    "input_ids": PROMPT,
    "return_logprob": True,
    "logprob_start_len": 2,
    "top_logprobs_num": 3,
    "token_ids_logprob": [7, 8],
    "return_prompt_token_ids": True,
    "return_routed_experts": True,
    "routed_experts_start_len": 5,
    "return_indexer_topk": True,
    "return_sampling_mask": True,
    "sampling_logprobs_mode": "support",
    "return_hidden_states": "last",
}
PARAMS = {"temperature": 0.7, "top_k": 5, "sampling_seed": 3, "max_new_tokens": 6}


def floats(values):
    return [None if v is None or math.isnan(v) else float(np.float32(v)) for v in values]


def rows(candidates):
    pairs = iter(zip(floats(candidates.values), candidates.token_ids, strict=True))
    found = [[next(pairs) for _ in range(count)] for count in candidates.counts]
    assert next(pairs, None) is None
    return found


def pairs(entries):
    entries = entries or []
    return list(zip(floats(e[0] for e in entries), (e[1] for e in entries), strict=True))


def as_array(tensor):
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)


def assert_same_sample(choice, response):
    meta = response["meta_info"]
    assert (choice.text, choice.output_ids) == (response["text"], response["output_ids"])
    assert (choice.prompt_token_ids, choice.finish_reason) == (PROMPT, "length")
    assert (choice.usage.prompt_tokens, choice.usage.completion_tokens) == (20, 6)
    assert choice.weight_version == meta["weight_version"]
    for side, logprobs in (("input", choice.input_logprobs), ("output", choice.output_logprobs)):
        scored = list(zip(floats(logprobs.values), logprobs.token_ids, strict=True))
        assert scored == pairs(meta[f"{side}_token_logprobs"]) != []
        assert rows(logprobs.top) == list(map(pairs, meta[f"{side}_top_logprobs"]))
        selected = meta.get(f"{side}_token_ids_logprobs", [])
        assert rows(logprobs.selected) == list(map(pairs, selected))
    masks = zip(
        meta["output_token_sampling_logprobs"], meta["output_token_sampling_mask"], strict=True
    )
    assert rows(choice.sampling_masks) == [list(zip(floats(v), i, strict=True)) for v, i in masks]
    for name in ("routed_experts", "indexer_topk"):
        assert getattr(choice, name).data == b64decode(meta[name])
    assert as_array(choice.indexer_topk).shape == (25, 3, 5)
    assert as_array(choice.hidden_states).tolist() == [floats(meta["hidden_states"])]


async def test_generate(open_door, protocol, layout):
    cluster = await open_door(layout, sim={"protocol": protocol}, strict_outputs=True)
    n = 1 if (protocol, layout) == ("http", "pair") else 2  # The engine refuses more.
    params = {**PARAMS, "n": n}
    responses = await cluster.whole("/generate", {**EVERYTHING, "sampling_params": params})
    for stream in (False, True):
        reply = await ask(cluster, generate(params=params, rid="r", **EVERYTHING), stream=stream)
        assert (reply.id, reply.usage.prompt_tokens) == ("r", 20)
        assert reply.usage.completion_tokens == 6 * n
        assert [choice.index for choice in reply.choices] == list(range(n))
        for choice, response in zip(
            reply.choices, responses if n > 1 else [responses], strict=True
        ):
            assert_same_sample(choice, response)
            expected = cluster.worker.expected_rows("routed_experts", PROMPT + choice.output_ids[:])
            expected = expected[5:-1] if protocol == "grpc" else expected[5:-1].reshape(20, -1)
            assert np.array_equal(as_array(choice.routed_experts), expected)


async def test_chat(open_door, protocol, layout):
    cluster = await open_door(layout, sim={"protocol": protocol}, strict_outputs=True)
    fields = {"max_tokens": 5, "seed": 1, "logprobs": True, "top_logprobs": 2}
    fields |= {"return_routed_experts": True, "return_hidden_states": "last"}
    expected = await cluster.whole(CHAT, {"messages": HELLO, **fields})
    [theirs], usage = expected["choices"], expected["usage"]
    entries = theirs["logprobs"]["content"]
    tops = [top for entry in entries for top in entry["top_logprobs"]]
    for stream in (False, True):
        reply = await ask(cluster, chat(**fields), stream=stream)
        [ours] = reply.choices
        assert (ours.text, ours.finish_reason) == (theirs["message"]["content"], "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            usage["prompt_tokens"],
            5,
        )
        for columns, found in ((ours.output_logprobs, entries), (ours.output_logprobs.top, tops)):
            assert columns.values == floats(entry["logprob"] for entry in found)
            assert columns.tokens == [bytes(entry["bytes"]) for entry in found]
        assert ours.output_logprobs.top.counts == [2] * 5
        assert ours.routed_experts.data == b64decode(expected["sglext"]["routed_experts"])
        assert len(as_array(ours.routed_experts)) == usage["prompt_tokens"] + 4
        assert as_array(ours.hidden_states).tolist() == [floats(theirs["hidden_states"])]


async def test_each_choice_of_a_chat_has_its_ids_and_rows(open_door, protocol):
    cluster = await open_door(sim={"protocol": protocol})
    fields = {"max_tokens": 3, "n": 2, "seed": 1, "top_k": 4, "return_routed_experts": True}
    request = chat(**fields, return_token_ids=True, return_sampling_mask=True)
    for choice in (reply := await ask(cluster, request)).choices:
        ids = [*choice.prompt_token_ids, *choice.output_ids]
        expected = cluster.worker.expected_rows("routed_experts", ids)[:-1]
        assert choice.routed_experts.data == expected.tobytes()
        assert (len(choice.sampling_masks.counts), len(choice.sampling_masks.values)) == (3, 3)
    assert (len(reply.choices), reply.usage.prompt_tokens) == (2, len(ids) - 3)
    streamed = await ask(cluster, chat(**fields), stream=True)
    has_rows = [choice.HasField("routed_experts") for choice in streamed.choices]
    warned = [warning.partition(":")[0] for warning in streamed.warnings]
    assert (has_rows, warned) == (
        ([True, True], []) if protocol == "grpc" else ([True, False], ["n"])
    )


@pytest.mark.parametrize("sim", [{}, {"protocol": "http"}, "incremental"])
async def test_a_batch_with_stops_hidden_states_and_token_texts(open_door, sim):
    incremental = {"protocol": "http", "incremental_streaming_output": True}
    cluster = await open_door(sim=incremental if sim == "incremental" else sim)
    script = [40, 41, 42, 43, 44]
    fields = {"return_logprob": True, "return_text_in_logprobs": True}
    params = {"stop_token_ids": [43]}
    request = generate(9, controls={"script": script}, params=params, **fields)
    request.ClearField("input_ids")
    request.return_hidden_states = "all"
    request.extra_json = json.dumps({"input_ids": [[5, 6], [7, 8, 9]]})
    body = {"input_ids": [5, 6], "sampling_params": json.loads(request.sampling_params.extra_json)}
    body["sampling_params"] |= params
    expected = await cluster.whole("/generate", body | fields)
    texts = [entry[2].encode() for entry in expected["meta_info"]["output_token_logprobs"]]
    for stream in (False, True):
        reply = await ask(cluster, request, stream=stream)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 8)
        for choice, length in zip(reply.choices, (2, 3), strict=True):
            assert (choice.text, choice.output_ids) == (expected["text"], script[:4])
            assert (choice.finish_reason, choice.matched_token_id) == ("stop", 43)
            assert choice.output_logprobs.tokens == texts
            assert as_array(choice.hidden_states).shape == (length + 3, 8)


async def test_a_mixed_fleet_answers_from_either_kind(open_door):
    cluster = await open_door(count=2, sim=[{}, {"protocol": "http"}], policy="round_robin")
    request = generate(params={"temperature": 0})
    replies = [await ask(cluster, request, stream=i >= 2) for i in range(4)]
    assert len({(reply.choices[0].text, *reply.choices[0].output_ids) for reply in replies}) == 1
    assert (len(cluster.workers[0].requests), len(cluster.workers[1].bodies)) == (2, 2)


async def test_the_store_reference_comes_as_json(open_door, protocol, tmp_path):
    cluster = await open_door(sim={"protocol": protocol, "output_store_dir": tmp_path})
    request = generate(return_routed_experts=True, extra_json='{"return_outputs_via_store": true}')
    [choice] = (await ask(cluster, request)).choices
    stored = json.loads(choice.extra_json)["output_store_ref"]["fields"]
    assert stored["routed_experts"]["shape"] == [6, 4, 2]


async def test_tools_reasoning_and_structured_output(open_door, layout, tmp_path):
    model = write_tiny_model(tmp_path, template=TEMPLATE, extra_special=MARKERS)
    cluster = await open_door(layout, model=model)
    tools = [pb.Tool(name="forecast", description="Weather", parameters_json=json.dumps(SCHEMA))]
    text = f"<think>\nCold?\n</think>\n\nOne moment.\n{TAGGED_CALL}\n{TAGGED_CALL}"
    for stream in (False, True):
        request = chat(saying(cluster, text, chunk_sizes=[1]), tools=tools)
        [choice] = (await ask(cluster, request, stream=stream)).choices
        assert (choice.reasoning_content, choice.text) == ("Cold?", "One moment.")
        calls = [(call.index, call.name, call.arguments) for call in choice.tool_calls]
        assert calls == [(index, "forecast", '{"city": "Tromsø"}') for index in (0, 1)]
        assert (len({call.id for call in choice.tool_calls}), choice.finish_reason) == (
            2,
            "tool_calls",
        )

    # The next turn makes the prompt that it makes over HTTP.
    call = choice.tool_calls[0]
    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow"}
    said = {"role": "assistant", "reasoning_content": "Cold?"}
    request.messages.extend([pb.Message(**said, tool_calls=[call]), pb.Message(**result)])
    request.chat_template_kwargs_json = '{"enable_thinking": false}'
    await ask(cluster, request)
    ours = last_prompt(cluster)
    function = {"name": "forecast", "description": "Weather", "parameters": SCHEMA}
    said["tool_calls"] = [{"id": call.id, "function": json.loads(CALL)}]
    body = {"messages": [*HELLO, said, result], "chat_template_kwargs": {"enable_thinking": False}}
    body["tools"] = [{"type": "function", "function": function}]
    await cluster.whole(CHAT, body | saying(cluster, "a"))
    assert ours == last_prompt(cluster)

    def constraint():
        params = cluster.worker.requests[-1].sampling_params
        return getattr(params, params.WhichOneof("constraint"))

    no_thinking = {"chat_template_kwargs_json": '{"enable_thinking": false}'}
    await ask(cluster, chat(saying(cluster, "{}"), json_schema=json.dumps(SCHEMA), **no_thinking))
    assert json.loads(constraint()) == SCHEMA
    named = {"tools": tools, "tool_choice": {"name": "forecast"}}
    await ask(cluster, chat(saying(cluster, "{}"), **named, **no_thinking))
    assert "city" in constraint()
    request = chat(saying(cluster, TAGGED_CALL), tools=tools, tool_choice={"mode": "none"})
    assert not (await ask(cluster, request)).choices[0].tool_calls
