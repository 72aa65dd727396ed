import grpc
import pytest

from tests.support.simulators import until
from tests.worker.client import PROMPT, on_both, read_rest, request, room


@pytest.fixture
def start_pair(start):
    async def start_pair(**flags):
        prefill = await start(disaggregation_mode="prefill", **flags)
        return *prefill, *await start(disaggregation_mode="decode", **flags)

    return start_pair


async def test_a_pair_adds_up_to_a_single_worker(start_pair, client):
    prefill, to_prefill, _, to_decode = await start_pair()
    fields = {
        "max_new_tokens": 9,
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 3,
        "token_ids_logprob": [4],
    }
    single = await client.generate(**fields)
    first, rest = await on_both(to_prefill, to_decode, prefill.bootstrap_port, **fields)

    assert first.chunks == single.chunks[:1]
    assert first.complete.finish_reason == "length"
    single.chunks[0].ClearField("input_logprobs")
    for message in single.chunks[0], single.complete:
        message.output_logprobs.token_ids_logprobs[0].Clear()
    assert (rest.chunks, rest.complete) == (single.chunks, single.complete)


@pytest.mark.parametrize(
    ("fields", "ids", "reason"),
    [
        ({"max_new_tokens": 0}, [], "length"),
        ({"simulator": {"script": [9]}, "stop_token_ids": [9]}, [9], "stop"),
    ],
)
async def test_both_legs_end_when_the_first_token_ends_the_reply(start_pair, fields, ids, reason):
    prefill, to_prefill, _, to_decode = await start_pair()
    for reply in await on_both(to_prefill, to_decode, prefill.bootstrap_port, **fields):
        assert (reply.ids, reply.complete.finish_reason) == (ids, reason)


async def test_decode_reports_what_prefill_had_cached(start_pair):
    prefill, to_prefill, _, to_decode = await start_pair(page_size=2)
    rounds = [await on_both(to_prefill, to_decode, prefill.bootstrap_port) for _ in range(2)]
    assert [decoded.complete.cached_tokens for _, decoded in rounds] == [0, 4]


async def test_prefill_completes_only_when_decode_has_come(start_pair):
    prefill, to_prefill, _, to_decode = await start_pair()
    pair = room(prefill.bootstrap_port)
    call = to_prefill.Generate(request(disaggregated_params=pair))
    assert (await call.read()).HasField("chunk")
    assert "bootstrap_room" in (await to_prefill.attempt(disaggregated_params=pair)).error.details()
    assert prefill.running == ["r"]
    await to_decode.generate(disaggregated_params=pair)
    assert (await read_rest(call)).complete.completion_tokens == 1


async def test_decode_may_come_first(start_pair):
    prefill, to_prefill, decode, to_decode = await start_pair()
    pair = room(prefill.bootstrap_port)
    call = to_decode.Generate(request(disaggregated_params=pair, max_new_tokens=4))
    await decode.until_running()
    await to_prefill.generate(disaggregated_params=pair)
    assert len((await read_rest(call)).ids) == 4


@pytest.mark.parametrize("wrong", ["room", "port"])
async def test_legs_that_miss_each_other_both_fail(start_pair, wrong):
    prefill, to_prefill, decode, to_decode = await start_pair(disaggregation_timeout=0.1)
    astray = room(prefill.bootstrap_port, 8) if wrong == "room" else room(decode.port)
    call = to_prefill.Generate(request(disaggregated_params=room(prefill.bootstrap_port)))
    for reply in await to_decode.attempt(disaggregated_params=astray), await read_rest(call):
        assert (reply.complete, reply.error.code()) == (None, grpc.StatusCode.INTERNAL)
        assert "bootstrap room" in reply.error.details()


async def test_decode_refuses_the_handoff_of_another_prompt(start_pair):
    prefill, to_prefill, _, to_decode = await start_pair()
    pair = room(prefill.bootstrap_port)
    call = to_prefill.Generate(request([*PROMPT, 1], disaggregated_params=pair))
    assert (await to_decode.refusal(disaggregated_params=pair)).startswith("bootstrap_room:")
    call.cancel()


async def test_each_leg_needs_bootstrap_data(start_pair):
    _, to_prefill, _, to_decode = await start_pair()
    for client in to_prefill, to_decode:
        assert (await client.refusal()).startswith("disaggregated_params:")


async def test_a_fault_can_be_for_one_role_and_leaves_the_other_waiting(start_pair):
    prefill, to_prefill, decode, to_decode = await start_pair()
    fields = {
        "simulator": {"fault": {"kind": "fail", "role": "prefill"}},
        "disaggregated_params": room(prefill.bootstrap_port),
    }
    call = to_decode.Generate(request(**fields))
    assert (await to_prefill.attempt(**fields)).error.code() == grpc.StatusCode.UNAVAILABLE
    await until(lambda: decode.running and not prefill.running)
    call.cancel()
    await decode.until_idle()
