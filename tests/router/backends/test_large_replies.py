"""Replies over the limit of a gRPC message, which is lowered here."""

import asyncio
import base64

import numpy as np
import pytest

from tests.support.simulators import Fault, until
from tokenway.backends.sglang import grpc_extension
from tokenway.backends.transports import grpcio

LIMIT = 100_000
PROMPT = [5 + n % 200 for n in range(1000)]
WIDE = {"num_layers": 20, "experts_per_token": 4, "indexer_topk": 20, "context_length": 2048}
ROWS = {"return_routed_experts": True, "return_indexer_topk": True}


def asking(**fields):
    return {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 400}, **fields}


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr("tokenway.backends.transports.http2.call.MAX_MESSAGE_BYTES", LIMIT)
    monkeypatch.setitem(grpcio._CHANNEL_OPTIONS, "grpc.max_receive_message_length", LIMIT)
    monkeypatch.setattr(grpc_extension, "PIECE_BYTES", 30_001)


def assert_rows(cluster, reply):
    for kind in "routed_experts", "indexer_topk":
        data = base64.b64decode(reply["meta_info"][kind])
        expected = cluster.worker.expected_rows(kind, PROMPT + reply["output_ids"])[:-1]
        assert len(data) > 2 * LIMIT
        np.testing.assert_array_equal(np.frombuffer(data, "<i4"), expected.reshape(-1))


async def test_rows_come_in_pieces_also_after_an_abort(start, layout, transport):
    cluster = await start(layout, sim=WIDE, grpc_transport=transport, strict_outputs=True)
    assert_rows(cluster, await cluster.whole("/generate", asking(**ROWS)))

    cluster.worker.settings.faults = [Fault("hang", after_tokens=9)]
    made = cluster.worker.tokens_generated
    running = asyncio.create_task(cluster.whole("/generate", asking(**ROWS, rid="long")))
    await until(lambda: cluster.worker.tokens_generated > made + 5)
    await cluster.whole("/abort_request", {"rid": "long"})
    assert_rows(cluster, await running)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"return_routed_experts": True}, "return_routed_experts"),
        (
            {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 40},
            "top_logprobs_num",
        ),
    ],
)
async def test_what_comes_whole_is_one_final_error(start, monkeypatch, transport, fields, named):
    monkeypatch.setattr(grpc_extension, "PIECE_BYTES", 0)  # as between it and an older release
    cluster = await start(count=2, sim=WIDE, grpc_transport=transport, cb_failure_threshold=1)
    answer = await cluster.post("/generate", asking(**fields))
    assert (answer.status, answer.error["code"]) == (400, "message_too_large")
    assert answer.error["param"] == named
    assert answer.error["message"].startswith(f"{named}: the worker's reply is too large")
    assert sum(len(worker.requests) for worker in cluster.workers) == 1
    assert all(member.worker.healthy for member in cluster.router.registry.members)
    await cluster.until_idle()
