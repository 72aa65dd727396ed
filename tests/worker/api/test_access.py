"""API keys, TLS and health, on both protocols."""

import asyncio
import ssl

import aiohttp
import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.support.simulators import simulator
from tests.worker.client import read_rest, request
from tokenway_worker.errors import StartupError

AUTHORITY = trustme.CA()
LEAF = AUTHORITY.issue_cert("127.0.0.1")


async def test_the_key_guards_grpc(start):
    worker, client = await start(api_key="secret")
    wrong, right = ([("authorization", f"Bearer {key}")] for key in ("other", "secret"))
    for call in client.Generate(request(), metadata=wrong), client.Abort(pb.AbortRequest()):
        assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
    assert (await read_rest(client.Generate(request(), metadata=right))).complete
    assert [headers["authorization"] for headers in worker.headers] == ["Bearer secret"]
    assert "secret" not in str(
        await client.GetServerInfo(pb.GetServerInfoRequest(), metadata=right)
    )


async def test_the_key_guards_http_but_not_its_health(start_http):
    _, http = await start_http(api_key="secret")
    await http.generate(status=401)
    async with http.session.get("/health") as response:
        assert response.status == 200
    http.session.headers["Authorization"] = "Bearer secret"
    assert (await http.generate())["output_ids"]


async def reaches(worker, certificate):
    if worker.url.startswith("https://"):
        context = ssl.create_default_context(cadata=AUTHORITY.cert_pem.bytes().decode())
        if certificate:
            certificate.configure_cert(context)
        try:
            async with aiohttp.ClientSession() as session:
                return (await session.get(f"{worker.url}/health", ssl=context)).ok
        except aiohttp.ClientError:
            return False
    own = [certificate.private_key_pem, certificate.cert_chain_pems[0]] if certificate else []
    credentials = grpc.ssl_channel_credentials(*(p.bytes() for p in [AUTHORITY.cert_pem, *own]))
    async with grpc.aio.secure_channel(worker.url.removeprefix("grpcs://"), credentials) as channel:
        call = SglangSchedulerStub(channel).HealthCheck(pb.HealthCheckRequest())
        return await call.code() == grpc.StatusCode.OK


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("mutual", [False, True])
async def test_tls(folder, tmp_path, protocol, mutual):
    pems = {"ssl_certfile": LEAF.cert_chain_pems[0], "ssl_keyfile": LEAF.private_key_pem}
    pems |= {"ssl_ca_certs": AUTHORITY.cert_pem} if mutual else {}
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    async with simulator(folder, protocol=protocol, **{n: tmp_path / n for n in pems}) as worker:
        assert (await reaches(worker, LEAF), await reaches(worker, None)) == (True, not mutual)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"ssl_certfile": "missing.pem"}, "--ssl-certfile"),
        ({"ssl_ca_certs": "ca.pem"}, "--ssl-ca-certs"),
        ({"incremental_streaming_output": True}, "--protocol http"),
        ({"kv_events": True, "protocol": "http"}, "--kv-events"),
        ({"experts_per_token": 65}, "--num-experts"),
    ],
)
async def test_flags_that_cannot_work_are_named(start, flags, named):
    with pytest.raises(StartupError, match=named):
        await start(**flags)


async def test_health_follows_its_mode(start, start_http):
    (grpc_worker, client), (http_worker, http) = await start(), await start_http()
    standard = health_pb2_grpc.HealthStub(client.channel)

    def set_mode(mode):
        grpc_worker.set_health(mode)
        http_worker.set_health(mode)

    set_mode("slow")
    checks = asyncio.gather(
        client.HealthCheck(pb.HealthCheckRequest()),
        standard.Check(health_pb2.HealthCheckRequest()),
        http.session.get("/health"),
    )
    await asyncio.gather(client.generate(), http.generate())
    assert not checks.done()
    set_mode("unhealthy")
    own, common, response = await checks
    assert (own.healthy, common.status, response.status) == (False, common.NOT_SERVING, 503)
