"""Images on vLLM over gRPC, against vLLM's own HTTP server."""

import os
from pathlib import Path

import aiohttp
import pytest

from lib.engine_checks import engines
from lib.sglang_check.images import image_cases, write_tiny_vision
from tests.support.clusters import CHAT

GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": True}
FLAGS = [
    # Where vLLM fails to see that a template reads parts, it puts a message's images first.
    "--chat-template-content-format=openai",
    # The default would size the encoder's cache for a long video.
    '--limit-mm-per-prompt={"image": 2, "video": 0}',
    "--skip-mm-profiling",
]


def logprobs_of(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


async def test_the_ids_are_those_of_the_http_server(route_to, tmp_path):
    python = Path(os.environ["ENGINE_FOLDER"], "bin/python")
    model = write_tiny_vision(python, tmp_path / "vision")
    cases, expected = dict(image_cases()), {}
    with engines.vllm("http", tmp_path, model=model, flags=FLAGS) as url:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            for name, case in cases.items():
                body = GREEDY | case | {"return_token_ids": True}
                async with session.post(url + CHAT, json=body) as response:
                    expected[name] = await response.json()
    ids = {name: reply["choices"][0]["token_ids"] for name, reply in expected.items()}
    assert ids["one"] != ids["another"] and ids["two"] != ids["two swapped"]

    with engines.vllm("grpc", tmp_path, model=model, flags=FLAGS) as url:
        cluster = await route_to(url)
        asked = GREEDY | {"return_meta_info": True}
        replies = {name: await cluster.whole(CHAT, asked | case) for name, case in cases.items()}
    assert ids == {
        name: [entry[1] for entry in reply["choices"][0]["meta_info"]["output_token_logprobs"]]
        for name, reply in replies.items()
    }
    for name, reply in replies.items():
        [ours], [theirs] = reply["choices"], expected[name]["choices"]
        assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-3)
        assert reply["usage"]["prompt_tokens"] == expected[name]["usage"]["prompt_tokens"]
