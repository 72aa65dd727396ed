"""What `scripts/check_sglang` found on a real engine, kept true without one."""

import openai
import pytest
from grpc_health.v1 import health_pb2_grpc

from tests.support.clusters import CHAT, COMPLETIONS, HELLO, control
from tests.support.simulators import until
from tokenway_worker.api.grpc import responses
from tokenway_worker.api.grpc.servicer import Servicer


async def test_reasoning_content_is_there_to_be_read_even_if_null(single):
    async with openai.AsyncOpenAI(base_url=single.url + "/v1", api_key="none") as client:
        request = {"model": (await client.models.list()).data[0].id, "max_tokens": 3}
        whole = await client.chat.completions.create(messages=HELLO, **request)
        stream = await client.chat.completions.create(messages=HELLO, stream=True, **request)
        deltas = [chunk.choices[0].delta async for chunk in stream]
    assert len(deltas) > 2
    assert {part.reasoning_content for part in (whole.choices[0].message, *deltas)} == {None}


async def test_an_openai_reply_names_its_weights(start):
    cluster = await start(sim={"weight_version": "step-7"})
    for path, body in (CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hi"}):
        reply = await cluster.whole(path, {"max_tokens": 1, **body})
        assert reply["metadata"] == {"weight_version": "step-7"}


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_an_abort_has_every_field_of_the_engines(start, protocol):
    cluster = await start(sim={"protocol": protocol})
    params = {"max_new_tokens": 2000, **control(step_seconds=0.01)}
    body = {"text": "Hi", "rid": "it", "stream": True, "sampling_params": params}
    async with cluster.session.post(cluster.url + "/generate", json=body) as response:
        await response.content.readuntil(b"\n\n")
        await cluster.whole("/abort_request", {"rid": "it"})
        rest = await response.text()
    assert '{"type":"abort","message":"Aborted","status_code":null,"err_type":null}' in rest


async def test_a_logprob_without_a_token_is_dropped(start, monkeypatch):
    def fill_like_a_decode_engine(message, *args, fill=responses._fill, **options):
        fill(message, *args, **options)
        message.output_logprobs.token_ids.append(9)
        message.output_logprobs.token_logprobs.append(-1.0)

    monkeypatch.setattr(responses, "_fill", fill_like_a_decode_engine)
    body = {"text": "Hi", "return_logprob": True, "sampling_params": {"max_new_tokens": 0}}
    reply = await (await start("pair")).whole("/generate", body)
    assert reply["meta_info"]["output_token_logprobs"] == []


async def test_samples_that_would_share_a_bootstrap_room_reach_no_worker(start):
    pair = await start("pair", sim={"protocol": "http"})
    refusal = await pair.post(CHAT, {"messages": HELLO, "n": 2})
    assert (refusal.status, refusal.error["param"]) == (400, "n")
    assert [worker.bodies for worker in pair.workers] == [[], []]


async def test_a_worker_without_health_check_is_asked_the_standard_way(start, monkeypatch):
    monkeypatch.setattr(Servicer, "HealthCheck", Servicer._unimplemented)
    cluster = await start(health_check_interval_secs=0.01, health_failure_threshold=1)
    await cluster.whole("/generate", {"text": "Hi"})
    cluster.worker.set_health("unhealthy")
    await until(lambda: not any(m.worker.healthy for m in cluster.router.registry.members))


async def test_a_worker_with_no_health_call_at_all_is_routable(start, monkeypatch):
    monkeypatch.setattr(Servicer, "HealthCheck", Servicer._unimplemented)
    monkeypatch.setattr(health_pb2_grpc, "add_HealthServicer_to_server", lambda *_: None)
    await (await start()).whole("/generate", {"text": "Hi"})
