"""A chat's ids, in the places where trainers read them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clusters import CHAT, HELLO
from tests.support.replies import add_up_chat
from tokenway_pipeline.dialects.openai.chat import ChatRelay
from tokenway_pipeline.relay.cutting import PieceCutter

ASKED = {"messages": HELLO, "max_tokens": 12, "return_token_ids": True}


async def test_a_whole_reply_has_its_ids_under_both_names(start, protocol, layout):
    cluster = await start(layout, sim={"protocol": protocol}, strict_outputs=True)
    reply = await cluster.whole(CHAT, ASKED | {"return_routed_experts": True})
    [choice], usage = reply["choices"], reply["usage"]
    assert choice["token_ids"] == choice["response_token_ids"]
    assert len(choice["token_ids"]) == usage["completion_tokens"] == 12
    assert len(choice["prompt_token_ids"]) == usage["prompt_tokens"]


@pytest.mark.parametrize("logprobs", [False, True])
async def test_a_streams_ids_add_up_to_the_whole_replys(start, protocol, logprobs):
    cluster = await start(sim={"protocol": protocol}, tokenize_in_router=True)
    text = (await cluster.whole(CHAT, ASKED))["choices"][0]["message"]["content"]
    # The tokens of a stop string have no text, and are sent all the same.
    body = ASKED | {"logprobs": logprobs, "stop": text[-9:-2], "n": 2}
    whole, events = await cluster.whole(CHAT, body), await cluster.stream(CHAT, body)
    for choice, streamed in zip(whole["choices"], add_up_chat(events), strict=True):
        for name in ("token_ids", "response_token_ids", "prompt_token_ids"):
            assert streamed[name] == choice[name]
    # rllm looks for the prompt's in the first event alone.
    assert events[0]["choices"][0]["prompt_token_ids"] == whole["choices"][0]["prompt_token_ids"]
    assert sum("prompt_token_ids" in event["choices"][0] for event in events) == 2


async def test_a_stream_that_sglang_would_refuse_names_the_way_out(start):
    cluster = await start(sim={"protocol": "http"})
    error = (await cluster.post(CHAT, ASKED | {"stream": True})).error
    assert (error["param"], "--tokenize-in-router" in error["message"]) == (
        "return_token_ids",
        True,
    )


class AskedForIds:
    outputs = frozenset({"response_token_ids"})


@given(st.lists(st.integers(0, 600), max_size=3), st.integers(1, 900))
def test_a_relayed_reply_gets_the_second_name_wherever_it_is_cut(lengths, size):
    said = '"response_token_ids": [1]'
    choices = [{"text": said, "response_token_ids": list(range(n)), "z": [0]} for n in lengths]
    reply, cutter = json.dumps({"choices": choices}).encode(), PieceCutter()
    pieces = [cutter.feed(reply[at : at + size]) for at in range(0, len(reply), size)]
    amended = b"".join(ChatRelay().amend(AskedForIds, [*pieces, cutter.flush()]))
    expected = [choice | {"token_ids": choice["response_token_ids"]} for choice in choices]
    assert json.loads(amended) == {"choices": expected}
