"""A tenant's limits on one router. tests/router/peers has those of several."""

import asyncio
import json
import re

import anthropic
import grpc
import openai
import pytest

from tests.router.api.grpc import support as door
from tests.router.observability.test_metrics import generate, until_metric
from tests.support.clusters import CHAT, COMPLETIONS, HELLO, control
from tests.support.mounts import until_loaded
from tests.support.peers import eventually
from tests.support.scripted_worker import scripted_worker
from tests.support.simulators import until
from tests.support.tenants import ADMIN, key_of, tenant_flags
from tokenway.v1.inference_pb2_grpc import InferenceStub

TEAM = key_of("team")
HANG = {"kind": "hang", "after_tokens": 4}
each_protocol = pytest.mark.parametrize("protocol", ["grpc", "http"])


@pytest.fixture
def limited(start, tmp_path):
    """Starts a router on which `team` has these limits, and `other` has none."""
    return lambda limits, **flags: start(**tenant_flags(tmp_path, team=limits, other={}), **flags)


def account(cluster):
    return cluster.router.pipeline.traffic.limits.accounts["team"]


async def charge_for(cluster, path, body, status=200):
    accounts = cluster.router.pipeline.traffic.limits.accounts
    before = accounts["team"].spent if accounts else 0
    answer = await cluster.post(path, body, **TEAM)
    assert answer.status == status, answer.text
    assert (account(cluster).places.own, account(cluster).held.own) == (0, 0)
    return account(cluster).spent - before, answer


async def test_each_api_refuses_in_its_own_shape(limited):
    cluster = await limited({"tokens_per_minute": 6}, grpc_port=0)
    # It is larger than a minute's tokens, and is served all the same.
    await cluster.whole("/generate", generate([5] * 30, 6), **TEAM)
    words = r"the tenant team has reached its tokens_per_minute of 6; try again in (\d+)s"

    def check(message, retry_after):
        assert re.fullmatch(words, message)[1] == retry_after
        assert 240 < int(retry_after) <= 301

    options = {"api_key": "k-team", "max_retries": 0}
    chat = {"model": "default", "messages": HELLO, "max_tokens": 1}
    async with openai.AsyncOpenAI(base_url=cluster.url + "/v1", **options) as client:
        for call in (
            client.chat.completions.create(**chat, stream=True),
            client.responses.create(model="default", input="one"),
        ):
            with pytest.raises(openai.RateLimitError) as caught:
                await call
            assert caught.value.code == "rate_limit_exceeded"
            check(caught.value.body["message"], caught.value.response.headers["Retry-After"])
    async with anthropic.AsyncAnthropic(base_url=cluster.url, **options) as client:
        with pytest.raises(anthropic.RateLimitError) as caught:
            await client.messages.create(**chat)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "rate_limit_error")
    check(body["error"]["message"], caught.value.response.headers["Retry-After"])
    answer = await cluster.post("/generate", generate(), **TEAM)
    assert answer.status == 429
    check(answer.error["message"], answer.headers["Retry-After"])
    async with grpc.aio.insecure_channel(f"127.0.0.1:{cluster.router.grpc_port}") as channel:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await InferenceStub(channel).Generate(
                door.generate(), metadata=[("x-api-key", "k-team")]
            )
    assert caught.value.code().name == "RESOURCE_EXHAUSTED"
    check(caught.value.details(), caught.value.trailing_metadata()["retry-after"])

    await cluster.whole("/generate", generate(), **key_of("other"))
    assert "other" not in cluster.router.pipeline.traffic.limits.accounts
    refused = {"tenant": "team", "reason": "tokens_per_minute"}
    assert await cluster.metric("tokenway_refusals_total", **refused) == 5


async def test_waiting_requests_take_places_and_every_ending_frees_one(limited):
    cluster = await limited({"max_concurrent_requests": 2}, max_concurrent_requests=1)
    assert (await cluster.post("/generate", b"{", **TEAM)).status == 400
    open_requests = []
    for state in "running", "waiting":
        open_requests.append(
            asyncio.create_task(cluster.post("/generate", generate(tokens=9, fault=HANG), **TEAM))
        )
        await until_metric(cluster, 1, "tokenway_tenant_open_requests", tenant="team", state=state)
    answer = await cluster.post("/generate", generate(), **TEAM)
    assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
    assert "max_concurrent_requests of 2" in answer.error["message"]
    open_requests[1].cancel()
    await cluster.whole("/abort_request", {"abort_all": True}, **ADMIN)
    await until_metric(cluster, 0, "tokenway_open_requests")
    await asyncio.gather(*(cluster.whole("/generate", generate(), **TEAM) for _ in range(2)))


@each_protocol
async def test_a_burst_is_stopped_by_what_it_may_use_and_pays_for_what_it_did(limited, protocol):
    cluster = await limited({"tokens_per_minute": 100}, sim={"protocol": protocol})
    body = generate([5] * 10, 35, fault=HANG) | {"stream": True}
    burst = [asyncio.create_task(cluster.post("/generate", body, **TEAM)) for _ in range(8)]
    await until(lambda: sum(request.done() for request in burst) == 5)
    for refused in filter(asyncio.Task.done, burst):
        assert "tokens are held for the output" in refused.result().error["message"]
    await until(lambda: account(cluster).spent == 3 * (10 + 4))  # while the streams are open
    assert account(cluster).held.own == 3 * (35 - 4)
    for request in burst:
        request.cancel()
    await until(lambda: not account(cluster).places.own)
    assert (account(cluster).spent, account(cluster).held.own) == (3 * (10 + 4), 0)
    await cluster.whole("/generate", generate(), **TEAM)


@each_protocol
async def test_a_request_is_charged_its_usage(limited, protocol):
    sim = {"protocol": protocol}
    cluster = await limited({"tokens_per_minute": 10**6}, sim=sim, retry_initial_backoff_ms=1)
    for path, body in [
        (CHAT, {"messages": HELLO, "max_tokens": 3, "n": 4}),
        (COMPLETIONS, {"prompt": ["one", "one two three"], "max_tokens": 2, "n": 2}),
    ]:
        charged, answer = await charge_for(cluster, path, body)
        assert charged == answer.json["usage"]["total_tokens"]

    # An HTTP worker does not say what this one used.
    body = {"prompt": "one two three four " * 20, "max_tokens": 5}
    exact, _ = await charge_for(cluster, COMPLETIONS, body)
    charged, _ = await charge_for(cluster, COMPLETIONS, body | {"stream": True})
    assert charged == (exact if protocol == "grpc" else 96 + 5)

    batch = generate(tokens=2) | {"input_ids": [[400] * 40, [400] * 40, [5]], "stream": True}
    assert (await charge_for(cluster, "/generate", batch))[0] == 81 + 6

    status = 200 if protocol == "grpc" else 404  # The simulator lacks the route.
    assert (await charge_for(cluster, "/v1/tokenize", {"prompt": "one"}, status))[0] == 0
    assert (await charge_for(cluster, "/generate", generate([10**6]), 400))[0] == 0
    refused = generate([5] * 9, fault={"kind": "refuse"})
    assert (await charge_for(cluster, "/generate", refused, 503))[0] == 0


async def test_a_broken_stream_pays_for_its_tokens_and_a_hang_up_for_its_prompt(limited):
    cluster = await limited({"tokens_per_minute": 10**6}, disable_retries=True)
    broken = generate([5] * 9, 20, fault={"kind": "fail", "after_tokens": 4}) | {"stream": True}
    assert (await charge_for(cluster, "/generate", broken))[0] == 9 + 4
    silent = {"prompt": [5] * 7, **control(fault={"kind": "hang"})}
    request = asyncio.create_task(cluster.post(COMPLETIONS, silent, **TEAM))
    await cluster.worker.until_running()
    request.cancel()
    await until(lambda: not account(cluster).places.own)
    assert account(cluster).spent == 9 + 4 + 7


def events(*documents):
    return [f"event: {d['type']}\ndata: {json.dumps(d)}\n\n".encode() for d in documents]


async def test_relayed_messages_and_responses_are_charged_too(limited):
    cluster = await limited({"tokens_per_minute": 10**6}, count=0)
    of_message = {"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 3}
    of_response = {
        "input_tokens": 30,
        "input_tokens_details": {"cached_tokens": 20},
        "output_tokens": 3,
    }
    delta = {"type": "message_delta", "usage": of_message}
    completed = {"type": "response.completed", "response": {"usage": of_response}}
    async with scripted_worker() as worker:
        await cluster.whole("/workers", {"url": worker.url}, **ADMIN)
        for path, usage, ending in [
            ("/v1/messages", of_message, events(delta, {"type": "message_stop"})),
            ("/v1/responses", of_response, events(completed)),
        ]:
            for chunks in [json.dumps({"usage": usage}).encode()], ending, [b"".join(ending)]:
                stream = chunks[0].startswith(b"event")
                worker.content_type = "text/event-stream" if stream else "application/json"
                worker.script = lambda _, chunks=chunks: chunks
                assert (await charge_for(cluster, path, {"stream": stream}))[0] == 33
        assert await cluster.metric("tokenway_tokens_total", kind="cached") == 6 * 20

        worker.content_type, worker.script = "application/json", lambda _: [b'{"input_tokens":9}']
        assert (await charge_for(cluster, "/v1/messages/count_tokens", {"messages": HELLO}))[0] == 0
        ranking = {"query": "a" * 38, "documents": ["b" * 396]}
        assert (await charge_for(cluster, "/v1/rerank", ranking))[0] == 110


async def test_a_reload_keeps_the_counts(limited, tmp_path):
    cluster = await limited({"max_concurrent_requests": 1, "tokens_per_minute": 200})
    body = generate([5] * 90, 9, fault=HANG)
    running = asyncio.create_task(cluster.post("/generate", body, **TEAM))
    await cluster.worker.until_running()
    tenant_flags(tmp_path, team={"max_concurrent_requests": 1, "tokens_per_minute": 20})
    cluster.router.reload()

    async def is_out_of_tokens():
        answer = await cluster.post("/generate", generate(), **TEAM)
        assert answer.status == 429
        return "tokens_per_minute of 20;" in answer.text

    await eventually(is_out_of_tokens)
    running.cancel()


async def test_a_lowered_limit_does_not_charge_for_what_the_old_one_allowed(limited, tmp_path):
    cluster = await limited({"tokens_per_minute": 600})
    await cluster.whole("/generate", generate([5] * 500, 1), **TEAM)
    tenant_flags(tmp_path, team={"tokens_per_minute": 6})
    cluster.router.reload()
    await until_loaded(cluster, "tenants", tmp_path / "tenants.yaml")
    # It has used a whole minute of the new limit, and so gets in with the first token refilled.
    answer = await cluster.post("/generate", generate([5] * 5, 1), **TEAM)
    assert answer.status == 200 or answer.headers["Retry-After"] == "1"
    assert account(cluster).free_tokens() < 3


async def test_a_removed_tenants_open_and_waiting_requests_end_well(limited, tmp_path):
    limits = {"max_concurrent_requests": 2, "tokens_per_minute": 6000}
    cluster = await limited(limits, max_concurrent_requests=1)
    traffic = cluster.router.pipeline.traffic
    traffic.pause()
    answers = asyncio.gather(*(cluster.whole("/generate", generate(), **TEAM) for _ in range(2)))
    await until(lambda: traffic.admission.queued)
    tenant_flags(tmp_path, other={})
    cluster.router.reload()
    await until_loaded(cluster, "tenants", tmp_path / "tenants.yaml")
    assert (await cluster.post("/generate", generate(), **TEAM)).status == 401
    traffic.resume()
    await answers
    await until_metric(cluster, 2, "tokenway_requests_total", tenant="team", status="200")
