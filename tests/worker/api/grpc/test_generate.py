"""The Generate and Abort calls, which both engines share."""

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.simulators import until
from tests.support.tiny_model import EOS_ID
from tests.worker.client import PROMPT, read_rest, request, room

SCORED = {"return_logprob": True, "logprob_start_len": 0}


async def test_the_first_token_comes_alone_and_the_rest_by_interval(client):
    reply = await client.generate(max_new_tokens=11, stream_interval=4)
    assert reply.sizes == [1, 4, 4, 2]
    assert [chunk.completion_tokens for chunk in reply.chunks] == [1, 5, 9, 11]
    assert {chunk.prompt_tokens for chunk in reply.chunks} == {len(PROMPT)}
    assert (reply.complete.finish_reason, reply.complete.completion_tokens) == ("length", 11)
    assert reply.complete.WhichOneof("matched_stop") is None


async def test_the_workers_interval_applies_when_the_request_has_none(start):
    _, client = await start(stream_interval=3)
    assert (await client.generate(max_new_tokens=7)).sizes == [1, 3, 3]


@pytest.mark.parametrize(("style", "repeated"), [("last-chunk", 2), ("everything", 7)])
async def test_what_complete_repeats(start, style, repeated):
    _, client = await start(complete_repeats=style)
    reply = await client.generate(
        max_new_tokens=7, stream_interval=4, token_ids_logprob=[9], **SCORED
    )
    logprobs = reply.complete.output_logprobs
    assert reply.complete.output_ids == reply.ids[-repeated:]
    assert logprobs.token_logprobs == reply.logprobs[-repeated:]
    assert list(logprobs.token_ids_logprobs) == reply.column("token_ids_logprobs")
    assert reply.complete.HasField("input_logprobs") == (style == "everything")


async def test_without_streaming_everything_is_in_complete(client):
    streamed = await client.generate(max_new_tokens=9, **SCORED)
    whole = await client.generate(max_new_tokens=9, stream=False, **SCORED)
    assert whole.chunks == []
    assert whole.complete.output_ids == streamed.ids
    assert whole.complete.output_logprobs.token_logprobs == streamed.logprobs
    assert whole.complete.input_logprobs == streamed.chunks[0].input_logprobs


@pytest.mark.parametrize("start_len", [0, 2, 4])
async def test_input_logprobs_lead_with_an_unscored_token(client, start_len):
    everything = await client.generate(max_new_tokens=1, **SCORED)
    reply = await client.generate(
        max_new_tokens=3, return_logprob=True, logprob_start_len=start_len, top_logprobs_num=2
    )
    first, *later = reply.chunks
    assert first.input_logprobs.token_ids == PROMPT[start_len:]
    assert reply.prompt_logprobs == [None, *everything.prompt_logprobs[start_len + 1 :]]
    row_sizes = [len(row.values) for row in first.input_logprobs.top_logprobs]
    assert row_sizes == [0] + [2] * (len(PROMPT) - start_len - 1)
    assert not any(chunk.HasField("input_logprobs") for chunk in later)


@pytest.mark.parametrize(
    "fields",
    [
        {"return_logprob": True, "logprob_start_len": -1},
        {"return_logprob": True, "logprob_start_len": len(PROMPT)},
        {"return_logprob": False, "logprob_start_len": 0},
    ],
)
async def test_no_input_logprobs_unless_asked_for(client, fields):
    [chunk] = (await client.generate(max_new_tokens=1, **fields)).chunks
    assert not chunk.HasField("input_logprobs")
    assert chunk.HasField("output_logprobs") == fields["return_logprob"]


async def test_zero_new_tokens_only_scores(client):
    reply = await client.generate(max_new_tokens=0, token_ids_logprob=[8, 9], **SCORED)
    assert reply.sizes == [0]
    assert len(reply.prompt_logprobs) == len(PROMPT)
    assert [row.token_ids for row in reply.column("token_ids_logprobs")] == [[8, 9]]
    assert (reply.complete.finish_reason, reply.complete.completion_tokens) == ("length", 0)


@pytest.mark.parametrize(
    ("fields", "ids", "matched"),
    [
        ({}, [7, 8, 9, EOS_ID], EOS_ID),
        ({"max_new_tokens": 4}, [7, 8, 9, EOS_ID], EOS_ID),
        ({"stop_token_ids": [9, 8]}, [7, 8], 8),
        ({"stop_token_ids": [7]}, [7], 7),
    ],
)
async def test_a_stop_token_ends_the_output_and_stays_in_it(client, fields, ids, matched):
    reply = await client.generate(simulator={"script": [7, 8, 9]}, **fields)
    assert reply.ids == ids
    assert (reply.complete.finish_reason, reply.complete.matched_token_id) == ("stop", matched)


async def test_ignore_eos_ignores_stop_tokens_too(client):
    reply = await client.generate(
        simulator={"script": [7]}, stop_token_ids=[7], ignore_eos=True, max_new_tokens=4
    )
    assert reply.ids[:2] == [7, EOS_ID]
    assert (reply.complete.finish_reason, len(reply.ids)) == ("length", 4)


async def test_the_context_caps_the_output(start):
    _, client = await start(context_length=20)
    assert len((await client.generate([5] * 14, max_new_tokens=100)).ids) == 6
    assert (await client.refusal([5] * 15)).startswith("input_ids:")


REFUSED = [
    ("regex", {"regex": "a+"}),
    ("json_schema", {"json_schema": "{}"}),
    ("stop", {"stop": [""]}),
    ("n", {"n": 2}),
    ("return_hidden_states", {"return_hidden_states": True}),
    ("lora_id", {"lora_id": "adapter"}),
    ("mm_inputs", {"mm_inputs": {"image_data": [b"x"]}}),
    ("input_embeds", {"input_embeds": [0.5]}),
    ("data_parallel_rank", {"data_parallel_rank": 1}),
    ("input_ids", {"prompt": []}),
    ("input_ids", {"prompt": [1, 10**6]}),
    ("stop_token_ids", {"stop_token_ids": [10**6]}),
    ("logit_bias", {"logit_bias": {"-1": 1}}),
    ("logit_bias", {"logit_bias": {"1000000": 1}}),
    ("logit_bias", {"logit_bias": {"1": float("inf")}}),
    ("temperature", {"temperature": float("nan")}),
    ("top_p", {"top_p": 1.5}),
    ("stream_interval", {"stream_interval": -1}),
    ("logprob_start_len", {"return_logprob": True, "logprob_start_len": 6}),
    ("top_logprobs_num", {"return_logprob": True, "top_logprobs_num": 10**6}),
    ("token_ids_logprob", {"return_logprob": True, "token_ids_logprob": [10**6]}),
    ("disaggregated_params", {"disaggregated_params": room(1)}),
]


async def test_a_refusal_names_the_field(start):
    worker, client = await start()
    named = [(await client.refusal(**fields)).partition(":")[0] for _, fields in REFUSED]
    assert named == [name for name, _ in REFUSED]
    assert (worker.running, len(worker.requests)) == ([], len(REFUSED))


async def test_min_new_tokens_needs_a_tokenizer(start):
    _, client = await start(skip_tokenizer_init=True)
    assert len((await client.generate(max_new_tokens=3)).ids) == 3
    assert (await client.refusal(min_new_tokens=1)).startswith("min_new_tokens:")


async def test_abort_ends_the_requests_with_that_prefix_after_their_tokens(start):
    worker, client = await start(decode_step_seconds=0.001)
    endless = {"max_new_tokens": 8000, "stream_interval": 5000}
    calls = [client.Generate(request(request_id=id, **endless)) for id in ("ab1", "ab2", "b")]
    await until(lambda: len(worker.running) == 3 and worker.tokens_generated > 30)
    await client.Abort(pb.AbortRequest(request_id="ab"))

    for call in calls[:2]:
        reply = await read_rest(call)
        assert reply.complete.finish_reason == "abort"
        assert reply.complete.completion_tokens == len(reply.ids) > 1
    assert (worker.running, worker.aborts) == (["b"], ["ab"])


async def test_abort_reaches_a_request_that_waits_for_prefill(start):
    worker, client = await start(prefill_tokens_per_second=0.001)
    call = client.Generate(request())
    await worker.until_running()
    await client.Abort(pb.AbortRequest(request_id="r"))
    reply = await read_rest(call)
    assert (reply.ids, reply.complete.finish_reason) == ([], "abort")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("slow", [{"decode_step_seconds": 99}, {"prefill_tokens_per_second": 0.01}])
async def test_a_cancelled_call_frees_the_request_and_its_place(start, stream, slow):
    worker, client = await start(**slow)
    call = client.Generate(request(stream=stream))
    await worker.until_running()
    call.cancel()
    await worker.until_idle()
    worker.settings.decode_step_seconds = worker.settings.prefill_tokens_per_second = 0
    assert len((await read_rest(client.Generate(request(max_new_tokens=3), timeout=10))).ids) == 3
