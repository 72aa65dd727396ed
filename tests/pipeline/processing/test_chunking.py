"""However the engine cuts its output, the reply is the same, and a stream adds up to it."""

import random

import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO, control
from tests.support.replies import (
    add_up_chat,
    add_up_completion,
    add_up_increments,
    without_varying,
)

WORDS = ["one", " two", " STOP", "é", "😀", '"', "\\", "\n", "<|im_start|>", " cat", "\u2028"]
STOPS = ["ST", "two c", "😀é", "\n\n", 'at"', "<|im_start|>"]


def cases(tokenizer, count=25):
    """Sampling parameters, and the same again with a random chunking."""
    draw = random.Random(7)
    for _ in range(count):
        text = "".join(draw.choices(WORDS, k=draw.randint(0, 14)))
        script = tokenizer.encode(text, add_special_tokens=False)
        params = {
            "stop": draw.sample(STOPS, draw.randint(0, 2)),
            "no_stop_trim": draw.random() < 0.3,
            "skip_special_tokens": draw.random() < 0.7,
        }
        sizes = [*draw.choices([0, 1, 2, 3, 7], k=3), draw.randint(1, 40)]
        yield (
            draw.randint(1, 30),
            params | control(script=script, chunk_sizes=[1]),
            params | control(script=script, chunk_sizes=sizes),
        )


@pytest.fixture(params=["last-chunk", "everything"])
async def cluster(request, start, layout, transport):
    return await start(layout, grpc_transport=transport, sim={"complete_repeats": request.param})


async def test_generate(cluster, tokenizer):
    asked = {
        "text": "one two",
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 2,
        "token_ids_logprob": [4],
    }
    for most, plain, chunked in cases(tokenizer):
        plain_body = {**asked, "sampling_params": {**plain, "max_new_tokens": most}}
        body = {**asked, "sampling_params": {**chunked, "max_new_tokens": most}}
        expected = without_varying(await cluster.whole("/generate", plain_body))
        deltas = await cluster.stream("/generate", {**body, "incremental_streaming_output": True})
        assert without_varying(await cluster.whole("/generate", body)) == expected
        assert without_varying((await cluster.stream("/generate", body))[-1]) == expected
        assert without_varying(add_up_increments(deltas)) == expected


@pytest.mark.parametrize(
    ("path", "asked", "add_up"),
    [
        (CHAT, {"messages": HELLO}, add_up_chat),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "n": 2}, add_up_chat),
        (COMPLETIONS, {"prompt": ["a b", "é"], "echo": True, "logprobs": 1}, add_up_completion),
    ],
)
async def test_openai(cluster, tokenizer, path, asked, add_up):
    for most, plain, chunked in cases(tokenizer, 15):
        expected = await cluster.whole(path, {**asked, **plain, "max_tokens": most})
        body = {**asked, **chunked, "max_tokens": most}
        events = await cluster.stream(path, {**body, "stream_options": {"include_usage": True}})
        assert (await cluster.whole(path, body))["choices"] == expected["choices"]
        assert add_up(events) == expected["choices"]
        assert events[-1]["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
