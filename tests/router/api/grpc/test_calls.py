"""What surrounds a call: keys, limits, endings, health and metrics."""

import asyncio

import grpc
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.router.api.grpc.support import add_up, ask, chat, failure, generate
from tests.support.simulators import Fault, until
from tokenway.config.options import ConfigError
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceStub

# Left to itself, gRPC's client reads megabytes ahead.
NO_READ_AHEAD = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
HANGS = {"fault": {"kind": "hang", "after_tokens": 2}}


async def test_each_method_needs_its_key(open_door):
    cluster = await open_door(api_key="client", admin_api_key="admin")
    reflect = cluster.channel.unary_unary(
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
    )
    methods = [
        ("client", lambda **o: ask(cluster, generate(), **o)),
        ("client", lambda **o: ask(cluster, generate(), stream=True, **o)),
        ("client", lambda **o: ask(cluster, chat(max_tokens=1), **o)),
        ("client", lambda **o: ask(cluster, chat(max_tokens=1), stream=True, **o)),
        ("client", lambda **o: reflect(b"\x3a\x00", **o)),  # list_services
        ("admin", lambda **o: cluster.door.Abort(pb.AbortRequest(rid="x"), **o)),
    ]
    for key, call in methods:
        await call(metadata=[("authorization", f"Bearer {key}")])
        await call(metadata=[("x-api-key", key)])
        for wrong in {"client", "admin", ""} - {key}:
            metadata = [("x-api-key", wrong)] if wrong else []
            assert (await failure(call(metadata=metadata)))[0] == "UNAUTHENTICATED"
    await HealthStub(cluster.channel).Check(HealthCheckRequest())


async def test_the_door_has_the_routers_certificate(open_door, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    cluster = await open_door(server_cert_path=str(tmp_path / "pem"))
    trust = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    async with grpc.aio.secure_channel(cluster.target, trust) as channel:
        assert (await InferenceStub(channel).Generate(generate())).usage.completion_tokens == 4
    assert (await failure(ask(cluster, generate())))[0] == "UNAVAILABLE"


async def test_a_taken_port_is_an_error(open_door, start):
    cluster = await open_door(count=0)
    with pytest.raises(ConfigError, match="--grpc-port: cannot listen"):
        await start(count=0, grpc_port=cluster.router.grpc_port)


async def test_limits_and_metrics_are_those_of_both_doors(open_door):
    cluster = await open_door(max_concurrent_requests=1, queue_size=0, max_payload_size=1000)
    assert (await failure(ask(cluster, generate(text="a" * 1000))))[0] == "RESOURCE_EXHAUSTED"
    await ask(cluster, chat(max_tokens=3))
    assert await cluster.metric("tokenway_tokens_total", kind="completion") == 3
    running = ask(cluster, generate(controls=HANGS))
    await cluster.worker.until_running()
    assert (await cluster.post("/generate", {"text": "a"})).status == 429
    assert (await failure(ask(cluster, chat())))[0] == "RESOURCE_EXHAUSTED"
    running.cancel()
    for status in ("200", "429"):
        labels = {"route": "/v1/chat/completions", "status": status}
        assert await cluster.metric("tokenway_requests_total", **labels) == 1


async def test_cancelling_and_deadlines_reach_the_workers(open_door, protocol, layout):
    cluster = await open_door(layout, sim={"protocol": protocol})
    call = cluster.door.GenerateStream(generate(controls=HANGS))
    await call.read()
    assert cluster.worker.running
    call.cancel()
    await cluster.until_idle()
    status, _, _ = await failure(ask(cluster, generate(controls=HANGS), timeout=0.3))
    assert status == "DEADLINE_EXCEEDED"
    await cluster.until_idle()
    await until(lambda: not cluster.router.exchanges.clients)


async def test_abort_reaches_requests_of_both_doors(open_door, protocol):
    cluster = await open_door(sim={"protocol": protocol})
    call = cluster.door.GenerateStream(generate(controls=HANGS, return_routed_experts=True))
    first = await call.read()
    assert (await cluster.door.Abort(pb.AbortRequest(rid=first.id))).aborted == 1
    while (chunk := await call.read()) is not grpc.aio.EOF:
        first.MergeFrom(chunk)
    assert (first.choice.finish_reason, first.choice.routed_experts.shape[0]) == (
        "abort",
        3 + len(first.choice.output_ids) - 1,
    )

    cluster.worker.settings.faults = [Fault("hang")]
    over_http = asyncio.create_task(cluster.whole("/generate", {"text": "a"}))
    whole = ask(cluster, chat())
    await cluster.worker.until_running(2)
    assert (await cluster.door.Abort(pb.AbortRequest(abort_all=True))).aborted == 2
    assert (await over_http)["meta_info"]["finish_reason"]["type"] == "abort"
    assert (await whole).choices[0].finish_reason == "abort"
    assert (await failure(cluster.door.Abort(pb.AbortRequest())))[::2] == (
        "INVALID_ARGUMENT",
        "rid",
    )


async def test_a_broken_stream_gives_its_tokens_and_then_its_status(open_door, protocol):
    cluster = await open_door(sim={"protocol": protocol}, disable_retries=True, strict_outputs=True)
    fault = {"kind": "fail", "after_tokens": 2}
    ids = []

    async def read():
        async for chunk in cluster.door.GenerateStream(generate(controls={"fault": fault})):
            ids.extend(chunk.choice.output_ids)

    assert ((await failure(read()))[0], len(ids)) == ("UNAVAILABLE", 2)
    request = generate(controls={"fault": {"kind": "drop_output"}}, return_routed_experts=True)
    assert (await failure(ask(cluster, request)))[::2] == ("DATA_LOSS", "routed_experts")


async def test_a_slow_reader_holds_back_only_its_own_stream(open_door):
    cluster = await open_door()
    tokens = 1500
    request = generate(tokens, params={"ignore_eos": True}, return_logprob=True)
    request.top_logprobs_num = 100
    async with grpc.aio.insecure_channel(cluster.target, NO_READ_AHEAD) as channel:
        stub = InferenceStub(channel)
        slow = stub.GenerateStream(request)
        await cluster.worker.until_running()
        [exchange] = cluster.router.exchanges.clients
        await until(lambda: not exchange._queue.has_room)
        assert (await add_up(stub.GenerateStream(generate(50)))).usage.completion_tokens == 50
        assert exchange._queue._bytes < 300_000
        [choice] = (await add_up(slow)).choices
    assert (len(choice.output_ids), len(choice.output_logprobs.top.values)) == (
        tokens,
        100 * tokens,
    )


async def test_a_drain_waits_until_a_whole_reply_is_written(open_door):
    cluster = await open_door(sim={"num_layers": 64, "experts_per_token": 8})
    async with grpc.aio.insecure_channel(cluster.target, NO_READ_AHEAD) as channel:
        request = generate(input_ids=[5] * 1000, return_routed_experts=True)
        call = channel.unary_stream("/tokenway.v1.Inference/Generate")(request.SerializeToString())
        await call.initial_metadata()
        draining = asyncio.create_task(cluster.router.drain(None))
        assert (await failure(ask(cluster, generate())))[0] == "UNAVAILABLE"
        assert not draining.done()
        assert pb.Reply.FromString(await call.read()).choices[0].routed_experts.shape[0] == 1003
        await draining


async def test_health_follows_readiness_and_a_drain_waits_for_calls(open_door, start):
    [worker] = (await start()).workers
    cluster = await open_door(count=0)
    health = HealthStub(cluster.channel)
    watch = health.Watch(HealthCheckRequest(service="tokenway.v1.Inference"))
    assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING
    assert (await failure(ask(cluster, generate())))[0] == "UNAVAILABLE"
    await cluster.whole("/workers", {"url": worker.url})
    assert (await watch.read()).status == HealthCheckResponse.SERVING
    assert (await failure(health.Check(HealthCheckRequest(service="other"))))[0] == "NOT_FOUND"

    running = ask(cluster, generate(controls=HANGS, rid="r"))
    await worker.until_running()
    draining = asyncio.create_task(cluster.router.drain(None))
    assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING
    assert (await health.Check(HealthCheckRequest())).status == HealthCheckResponse.NOT_SERVING
    assert (await failure(ask(cluster, generate())))[0] == "UNAVAILABLE"
    assert not draining.done()
    await cluster.door.Abort(pb.AbortRequest(rid="r"))
    assert (await running).choices[0].finish_reason == "abort"
    await draining
    watch.cancel()
