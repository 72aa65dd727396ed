import math
import re
from itertools import accumulate

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.simulators import Fault, until
from tests.support.tiny_model import EOS_ID
from tests.worker.client import PROMPT, read_rest, request
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.engines.simulator.model import prefix_hashes, roll


@given(st.lists(st.integers(0, 2**32 - 1), max_size=50), st.integers(0, 2**64 - 1))
def test_the_closed_form_of_the_hash_equals_rolling_it(tokens, state):
    assert prefix_hashes(tokens, state).tolist() == [*accumulate(tokens, roll, initial=state)][1:]


async def test_the_output_is_words_and_depends_on_the_whole_prompt(client, folder):
    reply = await client.generate()
    text = Tokenizer.load(folder).decode(reply.ids, skip_special_tokens=False)
    assert re.fullmatch(r"( [a-z]+){128}", text)
    assert len(set(reply.ids)) > 10
    assert (await client.generate([11, *PROMPT[1:]])).ids != reply.ids


async def test_another_simulator_continues_a_reply_to_the_same_end(start):
    _, one = await start(mean_reply_tokens=200)
    _, another = await start(mean_reply_tokens=200, decode_step_seconds=1e-6)
    whole = await one.generate(return_logprob=True)
    assert whole.ids[-1] == EOS_ID and len(whole.ids) > 3
    rest = await another.generate(PROMPT + whole.ids[:3], return_logprob=True)
    assert (rest.ids, rest.logprobs) == (whole.ids[3:], whole.logprobs[3:])


async def test_scoring_a_reply_gives_its_output_logprobs(client):
    wanted = {"return_logprob": True, "top_logprobs_num": 4}
    reply = await client.generate(max_new_tokens=20, **wanted)
    scored = await client.generate(PROMPT + reply.ids, logprob_start_len=4, **wanted)
    assert scored.prompt_logprobs[1:] == reply.logprobs
    assert scored.chunks[0].input_logprobs.top_logprobs[1:] == reply.column("top_logprobs")


@pytest.mark.parametrize("controls", [{}, {"script": [5, 300, 270]}])
async def test_every_kind_of_logprob_comes_from_one_distribution(client, controls):
    vocabulary = list(range((await client.GetModelInfo(pb.GetModelInfoRequest())).vocab_size))
    reply = await client.generate(
        simulator=controls,
        max_new_tokens=4,
        return_logprob=True,
        top_logprobs_num=len(vocabulary),
        token_ids_logprob=vocabulary,
    )
    columns = reply.column("top_logprobs"), reply.column("token_ids_logprobs")
    for token, logprob, top, selected in zip(reply.ids, reply.logprobs, *columns, strict=True):
        assert (top.token_ids[0], top.values[0]) == (token, logprob)
        assert top.values == sorted(top.values, reverse=True)
        assert sorted(top.token_ids) == vocabulary
        assert top.values == [selected.values[candidate] for candidate in top.token_ids]
        assert 0.3 < sum(map(math.exp, top.values)) <= 1


async def test_min_new_tokens_holds_eos_back(start):
    _, client = await start(mean_reply_tokens=1)
    assert (await client.generate()).ids == [EOS_ID]
    assert (await client.generate(min_new_tokens=5)).ids.index(EOS_ID) == 5


async def test_a_script_runs_past_the_default_length(start):
    _, client = await start(default_max_new_tokens=3)
    assert len((await client.generate()).ids) == 3
    assert (await client.generate(simulator={"script": [9] * 5})).ids == [9] * 5 + [EOS_ID]


async def test_chunk_sizes_repeat_and_may_be_zero(client):
    reply = await client.generate(max_new_tokens=9, simulator={"chunk_sizes": [0, 3, 1]})
    assert reply.sizes == [0, 3, 1, 0, 3, 1, 0, 1]


@pytest.mark.parametrize(
    "controls",
    [
        {"scirpt": [1]},
        {"script": [10**6]},
        {"script": [1.5]},
        {"chunk_sizes": [0]},
        {"fault": {"kind": "exit"}},
        {"fault": {"kind": "fail", "code": "OK"}},
    ],
)
async def test_bad_controls_are_refused(client, controls):
    assert (await client.refusal(simulator=controls)).startswith("custom_params.simulator")


async def test_a_request_can_step_at_its_own_speed(start):
    worker, client = await start(decode_step_seconds=99)
    slow = client.Generate(request())
    await until(lambda: worker.tokens_generated)
    assert len((await client.generate(simulator={"step_seconds": 0})).ids) == 128
    assert worker.tokens_generated == 129
    slow.cancel()


async def test_a_running_request_lengthens_the_step(start):
    worker, client = await start(decode_seconds_per_request=99)
    call = client.Generate(request())
    await call.read()
    await client.Abort(pb.AbortRequest(request_id="r"))
    assert (await read_rest(call)).complete.completion_tokens == worker.tokens_generated == 1


async def test_prompts_are_prefilled_in_order_of_arrival(start):
    worker, client = await start(prefill_tokens_per_second=100)
    long = client.Generate(request([5] * 8000))
    await worker.until_running(1)
    short = client.Generate(request([6], max_new_tokens=1))
    await worker.until_running(2)
    [load] = (await client.GetLoads(pb.GetLoadsRequest())).loads
    assert (load.num_waiting_reqs, load.num_waiting_uncached_tokens) == (2, 8001)
    long.cancel()
    assert len((await read_rest(short)).ids) == 1


async def cached(client, prompt, **fields):
    return (await client.generate(prompt, max_new_tokens=1, **fields)).complete.cached_tokens


async def test_the_cache_holds_whole_blocks_of_prompt_and_output(start):
    _, client = await start(page_size=4)
    prompt = list(range(10, 18))
    first = await client.generate(prompt, max_new_tokens=8)
    assert first.complete.cached_tokens == 0
    assert await cached(client, prompt) == 4
    assert await cached(client, [9, *prompt[1:]]) == 0
    assert await cached(client, [*prompt, *first.ids, 9]) == 12
    for start_len, expected in (0, 0), (5, 4):
        scoring = {"return_logprob": True, "logprob_start_len": start_len}
        assert await cached(client, prompt + first.ids, **scoring) == expected


async def test_the_least_recently_used_prompt_loses_its_end_first(start):
    _, client = await start(page_size=4, max_total_tokens=20)
    old, used, new = [3] * 9, [4] * 9, [5] * 9
    for prompt in used, old, used, new:
        await cached(client, prompt)
    assert (await cached(client, used), await cached(client, old)) == (8, 4)


@pytest.mark.parametrize("after", [0, 1, 6])
async def test_a_failure_comes_after_exactly_its_tokens(client, after):
    fault = {"kind": "fail", "after_tokens": after, "code": "DATA_LOSS", "message": "lost"}
    reply = await client.attempt(simulator={"fault": fault}, stream_interval=4)
    assert reply.ids == (await client.generate()).ids[:after]
    assert (reply.error.code(), reply.error.details()) == (grpc.StatusCode.DATA_LOSS, "lost")
    assert reply.complete is None


async def test_a_truncated_stream_ends_ok_without_complete(client):
    reply = await client.attempt(simulator={"fault": {"kind": "truncate", "after_tokens": 2}})
    assert (len(reply.ids), reply.complete, reply.error) == (2, None, None)


async def test_a_hung_request_stays_until_it_is_aborted(start):
    worker, client = await start(faults=[Fault("hang", after_tokens=2)])
    call = client.Generate(request())
    await until(lambda: worker.tokens_generated == 2)
    assert len((await client.generate(max_new_tokens=1, request_id="short")).ids) == 1
    assert worker.running == ["r"]
    await client.Abort(pb.AbortRequest(request_id="r"))
    reply = await read_rest(call)
    assert (len(reply.ids), reply.complete.finish_reason) == (2, "abort")


async def test_a_fault_with_a_rate_strikes_some_requests(start):
    worker, client = await start(random_seed=1)
    worker.settings.faults = [Fault("refuse", rate=0.25)]
    replies = [await client.attempt(max_new_tokens=1) for _ in range(60)]
    assert 5 < sum(reply.error is not None for reply in replies) < 25
