"""The RL extension over gRPC."""

import json
import math

import numpy as np
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.simulators import read_output, until
from tests.worker.client import PROMPT, on_both, read_rest, request
from tokenway.protos import worker_extension_pb2 as ext
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.core.job import ROW_KINDS

ALL_ROWS = {f"{kind}_start": 0 for kind in ROW_KINDS}
EXPERTS = {"routed_experts_start": 0}


async def abilities(client):
    info = await client.GetModelInfo(pb.GetModelInfoRequest())
    return set(ext.ModelInfoExtension.FromString(info.SerializeToString()).announcement.abilities)


@pytest.mark.parametrize(("layers", "top_k"), [(1, 1), (7, 3)])
async def test_rows_have_the_models_shape_and_follow_the_sequence(start, layers, top_k):
    worker, client = await start(num_layers=layers, experts_per_token=top_k, num_experts=9)
    reply = await client.generate(options=ALL_ROWS, max_new_tokens=20)
    for kind in ROW_KINDS:
        assert reply.rows(kind) == (0, worker.expected_rows(kind, PROMPT + reply.ids)[:-1].tolist())
    experts, indexer = (np.array(reply.rows(kind)[1]) for kind in ROW_KINDS[:2])
    assert (experts.shape, indexer.shape) == ((24, layers, top_k), (24, 3, 5))
    assert np.diff(np.sort(experts)).all() and 4 < len(np.unique(experts)) <= 9
    assert (indexer.max(axis=(1, 2)) <= np.arange(24)).all()
    other = await client.generate([11, *PROMPT[1:]], options=ALL_ROWS)
    assert other.rows("hidden_states")[1][4] != reply.rows("hidden_states")[1][4]


async def test_turns_join_to_the_whole_whatever_the_cache_holds(start):
    _, client = await start(page_size=2)
    first = await client.generate(options=EXPERTS, max_new_tokens=4)
    second = await client.generate(
        PROMPT + first.ids, options={"routed_experts_start": 8}, max_new_tokens=3
    )
    whole = await client.generate(options=ALL_ROWS, max_new_tokens=7)
    joined = first.rows("routed_experts")[1] + second.rows("routed_experts")[1]
    assert whole.rows("routed_experts") == (0, joined)
    assert whole.rows("hidden_states")[0] == whole.complete.cached_tokens == 4
    refusal = await client.refusal(options={"routed_experts_start": 6})
    assert refusal.startswith("routed_experts_start:")


@pytest.mark.parametrize("older", [False, True])
async def test_a_pair_splits_the_rows_at_the_prompts_end(start, client, older):
    worker, prefill = await start(disaggregation_mode="prefill")
    _, decode = await start(disaggregation_mode="decode", decode_repeats_prompt_rows=older)
    fields = {"options": {"routed_experts_start": 2, "sampling_mask": 2, "seed": 5}}
    single = await client.generate(**fields, temperature=1)
    first, rest = await on_both(prefill, decode, worker.bootstrap_port, **fields, temperature=1)
    _, whole = single.rows("routed_experts")
    assert (rest.ids, rest.masks) == (single.ids, single.masks)
    assert first.rows("routed_experts") == (2, whole[:3])
    position, rows = rest.rows("routed_experts")
    if older:
        assert (position, rows[3:]) == (2, whole[3:]) and rows[:3] != whole[:3]
    else:
        assert (position, rows) == (5, whole[3:])


@pytest.mark.parametrize(
    ("flags", "tokens", "rows"),
    [({"decode_step_seconds": 99}, 1, 5), ({"prefill_tokens_per_second": 0.01}, 0, 0)],
)
async def test_an_aborted_request_returns_the_rows_it_has(start, flags, tokens, rows):
    worker, client = await start(**flags)
    call = client.Generate(request(options=EXPERTS))
    await until(lambda: worker.running and worker.tokens_generated == tokens)
    await client.Abort(pb.AbortRequest(request_id="r"))
    assert (await read_rest(call)).outputs[-1].routed_experts.shape == [rows, 4, 2]


async def test_masks_hold_the_token_and_a_distribution(client):
    fields = {"temperature": 1, "top_k": 3, "max_new_tokens": 30, "stream_interval": 4}
    support = await client.generate(options={"sampling_mask": 2}, **fields)
    selected = await client.generate(options={"sampling_mask": 1}, stream=False, **fields)
    assert {len(mask.token_ids) for mask in support.masks} == {1, 2, 3}
    for token, full, one in zip(support.ids, support.masks, selected.masks, strict=True):
        assert one.token_ids == full.token_ids
        assert one.logprobs == [full.logprobs[list(full.token_ids).index(token)]]
        assert sum(map(math.exp, full.logprobs)) == pytest.approx(1, abs=1e-3)


async def test_a_seed_picks_a_reply_that_can_be_continued(client):
    replies = [(await client.generate(options={"seed": s})).ids for s in (None, 0, -1, 2**62)]
    assert len(set(map(tuple, replies))) == 4
    rest = await client.generate(PROMPT + replies[1][:9], options={"seed": 0})
    assert rest.ids[:-9] == replies[1][9:]


async def test_a_new_weight_version_changes_the_logprobs_alone(start):
    worker, client = await start(weight_version="1")
    old = await client.generate(return_logprob=True, max_new_tokens=3)
    worker.set_weight_version("2")
    new = await client.generate(return_logprob=True, max_new_tokens=3)
    assert [outputs.weight_version for outputs in new.outputs] == ["2", "", "", "2"]
    assert new.ids == old.ids and new.logprobs != old.logprobs
    assert (await client.GetModelInfo(pb.GetModelInfoRequest())).weight_version == "2"


async def test_stored_rows_can_be_read_back(start, client, tmp_path):
    _, storing = await start(output_store_dir=tmp_path / "store")
    options = ALL_ROWS | {"outputs_via_store": True}
    assert await abilities(storing) - await abilities(client) == {ext.ABILITY_OUTPUT_STORE}
    assert (await client.refusal(options=options)).startswith("output_store:")
    inline = await client.generate(options=ALL_ROWS)
    outputs = (await storing.generate(options=options, request_id="../a")).outputs[-1]
    ref = json.loads(outputs.output_store_ref_json)
    assert "../a" in ref["key"] and not outputs.HasField("routed_experts")
    assert ref["fields"]["routed_experts"] == {"dtype": "int32", "shape": [132, 4, 2]}
    for kind in "routed_experts", "indexer_topk":
        assert read_output(ref, kind).tolist() == inline.rows(kind)[1]


async def test_a_stock_worker_announces_and_adds_nothing(start, client):
    _, stock = await start(stock_protocol=True)
    reply = await stock.generate(options=ALL_ROWS | {"seed": 1, "sampling_mask": 1})
    assert reply.ids == (await client.generate()).ids
    assert not await abilities(stock) and not any(o.ByteSize() for o in reply.outputs)


async def test_a_stop_string_ends_at_the_token_that_completes_it(client, folder):
    script = Tokenizer.load(folder).encode("one é two three", add_special_tokens=False)
    reply = await client.generate(
        simulator={"script": script}, stop=["three", "tw", "é t"], options=EXPERTS
    )
    assert (reply.ids, reply.complete.matched_stop_str) == (script[:-1], "é t")
    assert len(reply.rows("routed_experts")[1]) == len(PROMPT) + len(reply.ids) - 1


@pytest.mark.parametrize(
    ("fault", "counts"),
    [
        ({"kind": "short_rows"}, ([9], [10], 6, 6)),
        ({"kind": "short_logprobs"}, ([10], [10], 6, 5)),
        ({"kind": "drop_output"}, ([], [], 0, 6)),
        ({"kind": "drop_output", "output": "indexer_topk"}, ([10], [], 6, 6)),
    ],
)
async def test_a_quiet_fault_leaves_out_one_thing(client, fault, counts):
    reply = await client.generate(
        options=ALL_ROWS | {"sampling_mask": 1},
        simulator={"fault": fault, "step_seconds": 0.001},
        return_logprob=True,
        max_new_tokens=6,
    )
    last = reply.outputs[-1]
    rows = last.routed_experts.shape[:1], last.indexer_topk.shape[:1]
    assert (*rows, len(reply.masks), len(reply.logprobs)) == counts


async def test_a_constraint_is_taken_with_a_script(start):
    worker, client = await start()
    assert (await client.generate(regex="a+", simulator={"script": [7]})).ids[0] == 7
    assert worker.requests[0].sampling_params.regex == "a+"
