"""Whose request it was, and what it used, in the log and the metrics."""

import logging
import re

import grpc
import pytest

from tests.router.api.grpc import support as door
from tests.router.observability.test_metrics import TOKENS, generate, scrape
from tests.support.clusters import CHAT, HELLO
from tests.support.simulators import Fault, until
from tests.support.tenants import key_of, tenant_flags
from tokenway.observability.logs import REQUEST_LOGGER
from tokenway.v1.inference_pb2_grpc import InferenceStub

SHORT = {"messages": HELLO, "max_tokens": 3}


@pytest.fixture
def logged():
    """Gives the usage in the next request's line."""
    records, logger, handler = [], logging.getLogger(REQUEST_LOGGER), logging.Handler()
    handler.emit, level = records.append, logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)

    async def next_usage():
        await until(lambda: records)
        return records.pop(0).usage

    yield next_usage
    logger.removeHandler(handler)
    logger.setLevel(level)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_the_line_and_the_metrics_agree_with_the_reply(
    start, logged, tmp_path, layout, protocol
):
    sim = {"protocol": protocol, "served_model_name": "llama"}
    cluster = await start(layout, sim=sim, grpc_port=0, **tenant_flags(tmp_path, a={}, b={}))
    expected = {"model": "llama", "worker": cluster.worker.url, "cached_tokens": 0}
    if layout == "pair":
        expected["prefill_worker"] = cluster.workers[0].url
    reply = await cluster.whole(CHAT, SHORT | {"model": "made-up"}, **key_of("a"))
    async with grpc.aio.insecure_channel(f"127.0.0.1:{cluster.router.grpc_port}") as channel:
        await InferenceStub(channel).Generate(door.generate(4), metadata=[("x-api-key", "k-b")])
    for tenant, prompt, completion in ("a", reply["usage"]["prompt_tokens"], 3), ("b", 3, 4):
        line = await logged()
        seconds = await cluster.metric("tokenway_time_to_first_token_seconds_sum", tenant=tenant)
        assert line.pop("first_token_seconds") == round(seconds, 6) > 0
        counts = {"prompt_tokens": prompt, "completion_tokens": completion}
        assert line == {"tenant": tenant, **expected, **counts}
        for kind in "prompt", "completion":
            counted = await cluster.metric(TOKENS, tenant=tenant, model="llama", kind=kind)
            assert counted == counts[f"{kind}_tokens"]
        assert await cluster.metric("tokenway_requests_total", tenant=tenant) == 1
    assert "made-up" not in await scrape(cluster)


async def test_a_retry_names_both_workers(start, logged):
    sims = [{"faults": [Fault("fail", after_tokens=5)]}, {}]
    cluster = await start(count=2, sim=sims, policy="round_robin", retry_initial_backoff_ms=1)
    for _ in range(2):
        await cluster.stream("/generate", generate([5, 6], 12))
    line = max(await logged(), await logged(), key=len)
    failing, sound = (worker.url for worker in cluster.workers)
    assert (line["attempts"], line["worker"], line["other_workers"]) == (2, sound, [failing])
    assert (line["prompt_tokens"], line["completion_tokens"]) == (2, 12)


async def test_an_unlisted_name_reaches_the_log_and_no_label(start, logged):
    cluster = await start(
        sim={"protocol": "http"}, trust_tenant_header=True, tenant_header_name="X-Team"
    )
    headers = {"X-Team": "stranger"}
    await cluster.post(CHAT, b"{", headers=headers)
    assert await logged() == {"tenant": "stranger"}
    await cluster.post(CHAT, SHORT | {"stream": True}, headers=headers)
    line = await logged()
    assert line["tokens_are_estimated"] and line["prompt_tokens"] > 0
    assert set(re.findall(r'tenant="(.*?)"', await scrape(cluster))) == {"default"}
