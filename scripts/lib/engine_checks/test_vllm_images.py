"""Images on vLLM over gRPC, against vLLM's own HTTP server."""

import os
from pathlib import Path

import aiohttp
import pytest

from lib.engine_checks import engines
from lib.sglang_check.images import image_cases, write_tiny_vision
from tests.support.clusters import CHAT

GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": True}
# The default would size the encoder's cache for a long video.
LIMITS = ["--limit-mm-per-prompt", '{"image": 2, "video": 0}', "--skip-mm-profiling"]


def logprobs_of(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


async def test_the_ids_are_those_of_the_http_server(route_to, tmp_path):
    python = Path(os.environ["ENGINE_FOLDER"], "bin/python")
    model = write_tiny_vision(python, tmp_path / "vision")
    cases, expected = dict(image_cases()), {}
    with engines.vllm("http", tmp_path, model=model, flags=LIMITS) as url:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            for name, case in cases.items():
                body = GREEDY | case | {"return_token_ids": True}
                async with session.post(url + CHAT, json=body) as response:
                    expected[name] = await response.json()
    ids = {name: reply["choices"][0]["token_ids"] for name, reply in expected.items()}
    assert ids["one"] != ids["another"] and ids["two"] != ids["two swapped"]

    with engines.vllm("grpc", tmp_path, model=model, flags=LIMITS) as url:
        cluster = await route_to(url)
        for name, case in cases.items():
            reply = await cluster.whole(CHAT, GREEDY | case | {"return_meta_info": True})
            [ours], [theirs] = reply["choices"], expected[name]["choices"]
            assert [entry[1] for entry in ours["meta_info"]["output_token_logprobs"]] == ids[name]
            assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-3)
            assert reply["usage"]["prompt_tokens"] == expected[name]["usage"]["prompt_tokens"]
