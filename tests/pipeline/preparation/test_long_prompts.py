"""Long lists of ids take another way than short ones, and must come out the same."""

import json
import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.clusters import CHAT, COMPLETIONS, HELLO
from tokenway.backends.grpc.call import serialize_with_prompt

LONG = 1500
SIM = {"context_length": 8192}


@given(st.lists(st.integers(0, 2**28 - 1), min_size=1), st.sampled_from([[], [2**28], [2**32 - 1]]))
def test_the_library_reads_back_every_id(some, rare):
    ids = some * (300 // len(some) + 1) + rare
    encoded = serialize_with_prompt(pb.GenerateRequest(request_id="a"), array("I", ids))
    assert pb.GenerateRequest.FromString(encoded) == pb.GenerateRequest(
        request_id="a", tokenized=pb.TokenizedInput(input_ids=ids)
    )


@pytest.mark.parametrize("indent", [None, "\t"])
async def test_a_long_prompt_reaches_the_worker_and_comes_back(start, tokenizer, indent):
    cluster = await start(sim=SIM)
    ids = random.Random(0).choices(range(tokenizer.size), k=LONG)
    for path, fields in {
        "/generate": {"input_ids": ids},
        COMPLETIONS: {"prompt": ids, "echo": True},
        CHAT: {"input_ids": ids, "messages": HELLO, "max_tokens": 2},
    }.items():
        body = json.dumps({**fields, "return_prompt_token_ids": True}, indent=indent)
        reply = await cluster.whole(path, body.replace("\n", "\r\n").encode())
        assert reply.get("choices", [reply])[0]["prompt_token_ids"] == ids
        assert cluster.worker.requests[-1].tokenized.input_ids == ids


async def test_a_long_text_has_the_tokenizers_ids(start, tokenizer):
    cluster = await start(sim=SIM)
    await cluster.whole("/generate", {"text": "one" + " two three" * 300})
    one, *rest = tokenizer.encode("one two three", add_special_tokens=True)
    assert cluster.worker.requests[-1].tokenized.input_ids == [one, *rest * 300]


async def test_a_stray_value_among_many_ids_is_named(start):
    cluster = await start(sim=SIM)
    for stray in [-1, 1.5, "7", None, True, [7], 10**6, 2**32 + 5, 2**64 + 5]:
        answer = await cluster.post("/generate", {"input_ids": [10] * LONG + [stray]})
        assert answer.status == 400, stray
        assert answer.error["param"].startswith("input_ids"), stray
    blank = await cluster.post("/generate", b'{"input_ids": [%b]}' % (b" " * 4096))
    assert blank.error["message"] == "input_ids: the prompt is empty"
    assert not cluster.worker.requests
