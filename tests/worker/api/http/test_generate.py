"""`/generate` over HTTP. What gRPC returns for the same request is the reference."""

import asyncio

import aiohttp
import pytest

from tests.support.simulators import Fault, read_output, until
from tests.support.tiny_model import EOS_ID
from tests.worker.client import PROMPT, room
from tests.worker.http_client import generate_body, steer, unpack
from tokenway_pipeline.model.tokenizer import Tokenizer

SCORED = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2}


def column(entries, index=0):
    return [entry[index] for entry in entries]


async def test_a_reply_has_the_tokens_and_logprobs_that_grpc_gives(http, client, folder):
    fields = SCORED | {"token_ids_logprob": [7]}
    reply = await http.generate(**fields, rid="mine", unknown=[1], return_text_in_logprobs=True)
    expected, meta = await client.generate(max_new_tokens=6, **fields), reply["meta_info"]
    assert reply["output_ids"] == column(meta["output_token_logprobs"], 1) == expected.ids
    assert reply["text"] == Tokenizer.load(folder).decode(expected.ids, skip_special_tokens=True)
    assert reply["text"] == "".join(column(meta["output_token_logprobs"], 2))
    assert column(meta["output_token_logprobs"]) == expected.logprobs
    assert column(meta["input_token_logprobs"]) == expected.prompt_logprobs
    for name in "top_logprobs", "token_ids_logprobs":
        assert list(map(column, meta[f"output_{name}"])) == [
            r.values for r in expected.column(name)
        ]
        assert [row is None for row in meta[f"input_{name}"]] == [True, False, False, False]
    assert (meta["id"], meta["finish_reason"]) == ("mine", {"type": "length", "length": 6})


async def test_streams_are_cumulative_or_incremental(start_http, http):
    _, incremental = await start_http(incremental_streaming_output=True)
    fields = SCORED | {"return_sampling_mask": True, "return_routed_experts": True, "rid": "r"}
    whole = await http.generate({"top_k": 4}, **fields)
    growing = await http.stream({"top_k": 4}, **fields)
    assert [len(event["output_ids"]) for event in growing] == [1, 2, 3, 4, 5, 6]
    assert [bool(e["meta_info"]["finish_reason"]) for e in growing] == [False] * 5 + [True]
    growing[-1]["meta_info"]["e2e_latency"] = whole["meta_info"]["e2e_latency"]
    assert growing[-1] == whole
    pieces = await incremental.stream({"top_k": 4}, **fields)
    assert "".join(event["text"] for event in pieces) == whole["text"]
    for name in "output_token_logprobs", "output_token_sampling_mask":
        assert [x for event in pieces for x in event["meta_info"][name]] == whole["meta_info"][name]


@pytest.mark.parametrize(("keep", "text"), [(False, "one é tw "), (True, "one é tw two t")])
async def test_only_the_text_is_trimmed_at_a_stop(http, folder, keep, text):
    script = Tokenizer.load(folder).encode("one é tw two three", add_special_tokens=False)
    params = steer(script=script) | {"stop": "two t", "no_stop_trim": keep, "max_new_tokens": 50}
    *earlier, last = await http.stream(params)
    assert (last["text"], last["output_ids"]) == (text, script)
    assert all(text.startswith(event["text"]) for event in earlier)
    assert last["meta_info"]["finish_reason"] == {"type": "stop", "matched": "two t"}
    ended = await http.generate(
        steer(script=[]) | {"no_stop_trim": keep, "skip_special_tokens": False}
    )
    assert (ended["text"], ended["output_ids"]) == ("<|im_end|>" * keep, [EOS_ID])


async def test_batches_and_samples(http):
    batch = await http.generate(text=["the cat", "a dog"], rid="b", return_logprob=[False, True])
    assert [reply["meta_info"]["id"] for reply in batch] == ["b_0", "b_1"]
    assert ["output_token_logprobs" in reply["meta_info"] for reply in batch] == [False, True]
    events = await http.stream(text=["the cat", "a dog"], rid=["x", "y"])
    last = {(e["index"], e["meta_info"]["id"]): e["text"] for e in events}
    assert last == {(0, "x"): batch[0]["text"], (1, "y"): batch[1]["text"]}
    samples = await http.generate({"n": 3, "sampling_seed": 4}, rid="lost")
    assert len({sample["text"] for sample in samples}) == 3
    assert samples[0]["text"] == (await http.generate({"sampling_seed": 4}))["text"]
    assert not any("lost" in sample["meta_info"]["id"] for sample in samples)


async def test_the_flat_forms_hold_the_nested_ones(http):
    fields = SCORED | {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}
    nested = (await http.generate({"top_k": 4}, **fields))["meta_info"]
    for name in "top_logprobs", "output_top_logprobs", "sampling_mask":
        fields[f"return_flat_raw_{name}"] = True
    flat = (await http.generate({"top_k": 4}, **fields))["meta_info"]
    fields |= {"return_flat_raw_top_logprobs_b64": True, "return_flat_raw_sampling_mask_b64": True}
    packed = (await http.generate({"top_k": 4}, **fields))["meta_info"]
    assert (flat["input_top_logprobs_shape"], flat["input_top_logprobs_null_prefix"]) == ([3, 2], 1)
    expected = {
        "input_top_logprobs_val_flat": map(column, nested["input_top_logprobs"][1:]),
        "output_top_logprobs_idx_flat": (column(row, 1) for row in nested["output_top_logprobs"]),
        "output_token_sampling_mask_flat": nested["output_token_sampling_mask"],
        "output_token_sampling_mask_row_lengths": [map(len, nested["output_token_sampling_mask"])],
        "output_token_sampling_logprobs_flat": nested["output_token_sampling_logprobs"],
    }
    for name, rows in expected.items():
        numbers = [number for row in rows for number in row]
        assert flat[name] == unpack(packed[f"{name}_b64"], packed[f"{name}_b64_dtype"]) == numbers


@pytest.mark.parametrize(("start_len", "first"), [(0, 0), (5, 5), (-1, 4)])
async def test_rows_come_in_the_engines_forms(start_http, start_len, first):
    worker, http = await start_http()
    asked = dict.fromkeys(
        ["return_routed_experts", "return_indexer_topk", "return_hidden_states"], True
    )
    reply = await http.generate(**asked, routed_experts_start_len=start_len)
    meta, read = reply["meta_info"], PROMPT + reply["output_ids"][:-1]
    for kind, start in ("routed_experts", first), ("indexer_topk", 0):
        assert unpack(meta[kind]) == worker.expected_rows(kind, read)[start:].ravel().tolist()
    hidden = worker.expected_rows("hidden_states", read).tolist()
    assert meta["hidden_states"] == [hidden[:5], *hidden[5:]]
    last = await http.generate(return_hidden_states="last")
    assert last["meta_info"]["hidden_states"] == hidden[-1]


async def test_only_a_worker_with_a_store_heeds_the_flag(start_http, http, tmp_path):
    _, storing = await start_http(output_store_dir=tmp_path)
    fields = {"return_routed_experts": True, "return_outputs_via_store": True}
    inline, stored = [(await each.generate(**fields))["meta_info"] for each in (http, storing)]
    assert "output_store_ref" not in inline and "routed_experts" not in stored
    rows = read_output(stored["output_store_ref"], "routed_experts")
    assert rows.ravel().tolist() == unpack(inline["routed_experts"])


@pytest.mark.parametrize("rooms", [7, [7, 8]])
async def test_a_pair_serves_a_batch(start_http, http, rooms):
    worker, prefill = await start_http(disaggregation_mode="prefill")
    _, decode = await start_http(disaggregation_mode="decode")
    fields = SCORED | {"input_ids": [PROMPT, [9, 8]], "return_routed_experts": True}
    legs = await asyncio.gather(
        prefill.generate(**fields, **room(worker.bootstrap_port, rooms)),
        decode.generate(**fields, **room(worker.bootstrap_port, [7, 8])),
    )
    for replies in zip(*legs, await http.generate(**fields), strict=True):
        first, rest, whole = (reply["meta_info"] for reply in replies)
        joined = unpack(first["routed_experts"]) + unpack(rest["routed_experts"])
        assert joined == unpack(whole["routed_experts"])
        assert first["input_token_logprobs"] == whole["input_token_logprobs"]
        assert rest["output_token_logprobs"] == whole["output_token_logprobs"]


async def test_a_refusal_names_the_field(start_http):
    worker, http = await start_http()
    for name, params, fields in [
        (
            "routed_experts_start_len",
            {},
            {"return_routed_experts": True, "routed_experts_start_len": 6},
        ),
        (
            "routed_experts_start_len",
            {},
            {"return_routed_experts": True, "routed_experts_start_len": -2},
        ),
        ("return_sampling_mask", {}, {"return_sampling_mask": True}),
        ("rid", {}, {"input_ids": [[1], [2]], "rid": ["a", "a"]}),
        ("cache_salt", {}, {"cache_salt": ["a", "b"]}),
        ("input_ids", {}, {"input_ids": [1, [2]]}),
        ("input_ids", {}, {"input_ids": [[1], []]}),
        ("image_data", {}, {"image_data": "x"}),
        ("max_new_tokens", {"max_new_tokens": 9000}, {}),
        ("n", {"n": 2}, room(1)),
    ]:
        message = (await http.generate(params, **fields, status=400))["error"]["message"]
        assert message.startswith(f"{name}:")
        assert (await http.stream(params, **fields))[0]["error"]["message"] == message
    assert "typo" in (await http.generate({"typo": 1}, status=400))["message"]
    await worker.until_idle()


async def test_aborts_answer_with_the_tokens_so_far(start_http):
    worker, http = await start_http(faults=[Fault("hang", after_tokens=2)])
    calls = [asyncio.create_task(http.generate(rid=rid)) for rid in ("ab", "abc", "b1")]
    await until(lambda: worker.tokens_generated == 6)
    await http.post("/abort_request", {"rid": "b"})
    await http.post("/abort_request", {"rid": "ab"})
    await until(lambda: worker.running == ["b1"])
    await http.post("/abort_request", {"abort_all": True})
    for reply in await asyncio.gather(*calls):
        assert (len(reply["output_ids"]), reply["meta_info"]["finish_reason"]["type"]) == (
            2,
            "abort",
        )


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_frees_every_sample(start_http, stream):
    worker, http = await start_http(decode_step_seconds=99)
    call = asyncio.create_task(http.generate({"n": 2}, stream=stream))
    await worker.until_running(2)
    call.cancel()
    await worker.until_idle()
    assert worker.tokens_generated == 2


async def test_faults(http):
    await http.generate(steer(fault={"kind": "refuse"}), stream=True, status=503)
    failing = steer(fault={"kind": "fail", "after_tokens": 2, "code": "INTERNAL"})
    await http.generate(failing, status=500)
    last = (await http.stream(failing))[-1]
    assert (len(last["output_ids"]), last["meta_info"]["finish_reason"]["status_code"]) == (2, 500)
    cut = steer(fault={"kind": "truncate", "after_tokens": 2})
    assert [e["meta_info"]["finish_reason"] for e in await http.generate(cut, stream=True)] == [
        None
    ] * 2
    with pytest.raises(aiohttp.ClientPayloadError):
        await http.generate(cut)
    short = await http.generate(steer(fault={"kind": "short_logprobs"}), return_logprob=True)
    assert len(short["meta_info"]["output_token_logprobs"]) == len(short["output_ids"]) - 1


async def test_stopping_breaks_open_requests(start_http):
    worker, http = await start_http(decode_step_seconds=99)
    async with http.session.post("/generate", json=generate_body(stream=True)) as response:
        await worker.stop()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_without_a_tokenizer_it_serves_ids(start_http):
    worker, http = await start_http(vocab_size=60)
    assert set(await http.generate()) == {"output_ids", "meta_info"}
    assert (await http.generate(text="a", status=400))["error"]["message"].startswith("text:")
    assert b'"text": "a"' in worker.bodies[1]
    assert worker.headers[1]["content-type"] == "application/json"
