import asyncio
import gzip
import json

from tests.support.clusters import CHAT, HELLO, control
from tests.support.simulators import until

SHORT = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
STUCK = {"input_ids": [5], "rid": "stuck", "sampling_params": control(fault={"kind": "hang"})}


async def test_past_the_queue_comes_a_429_and_the_queue_is_served_in_turn(start):
    cluster = await start(max_concurrent_requests=1, queue_size=3)
    admission = cluster.router.pipeline.traffic.admission
    stuck = asyncio.create_task(cluster.whole("/generate", STUCK))
    await cluster.worker.until_running()
    queued = []
    for index in range(3):
        body = {**SHORT, "input_ids": [10 + index], "rid": str(index)}
        queued.append(asyncio.create_task(cluster.whole("/generate", body)))
        await until(lambda: admission.queued == len(queued))

    refused = await cluster.post("/generate", SHORT)
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert (await cluster.get("/health")).status == 200
    await cluster.whole("/abort_request", {"rid": "1"})
    await cluster.whole("/abort_request", {"rid": "stuck"})
    replies = await asyncio.gather(stuck, *queued)
    finishes = [reply["meta_info"]["finish_reason"]["type"] for reply in replies]
    assert finishes == ["abort", "length", "abort", "length"]
    assert [sent.tokenized.input_ids[0] for sent in cluster.worker.requests] == [5, 10, 12]


async def test_the_wait_is_bounded_and_a_hang_up_gives_its_place_back(start):
    cluster = await start(max_concurrent_requests=1, queue_timeout_secs=0.05)
    stuck = asyncio.create_task(cluster.whole("/generate", STUCK))
    await cluster.worker.until_running()
    assert (await cluster.post("/generate", SHORT)).status == 429
    stuck.cancel()
    await cluster.until_idle()
    await cluster.whole("/generate", SHORT)


async def test_a_rate_limit_refuses_a_burst_or_spreads_it(start):
    refusing = await start(rate_limit_tokens_per_second=0.001, queue_size=0)
    assert [(await refusing.post("/generate", SHORT)).status for _ in range(2)] == [200, 429]
    spreading = await start(rate_limit_tokens_per_second=20)
    await asyncio.gather(*(spreading.whole("/generate", SHORT) for _ in range(25)))


async def test_past_each_limit_comes_a_refusal(start):
    cluster = await start(max_payload_size=10_000_000)
    nested = json.loads('{"a":' * 130 + "1" + "}" * 130)
    for body, status, named in [
        ({"messages": HELLO, "n": 1025}, 400, "n: "),
        ({"messages": HELLO, "stop": ["a"] * 65}, 400, "stop: "),
        ({"messages": HELLO, "stop": "a" * 1025}, 400, "stop"),
        ({"messages": HELLO, "metadata": nested}, 400, "nested"),
        ({"messages": [{"role": "user", "content": "a" * 600_000}]}, 400, "characters"),
        (b'{"a":[' + b"1," * 4_000_001 + b"1]}", 413, "values"),
    ]:
        answer = await cluster.post(CHAT, body)
        assert (answer.status, named in answer.error["message"]) == (status, True), answer.text
    batch = await cluster.post("/generate", {"input_ids": [[5]] * 8193})
    assert (batch.status, batch.error["param"]) == (400, "input_ids")
    bomb = gzip.compress(b'{"text":"' + b"a" * 30_000_000 + b'"}')
    assert (
        await cluster.post("/generate", bomb, headers={"Content-Encoding": "gzip"})
    ).status == 413
    assert cluster.worker.requests == []
