import grpc
import pytest

from tests.support.simulators import until
from tokenway_pipeline.fleet import Role


async def protocols(cluster):
    return [worker["protocol"] for worker in (await cluster.get("/workers")).json["workers"]]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_sglang_is_recognised(start, protocol):
    cluster = await start(sim={"protocol": protocol})
    assert await protocols(cluster) == [f"sglang-{protocol}"]


async def test_a_grpc_server_that_is_no_engine_is_named_as_such(start):
    cluster = await start(count=0)
    server = grpc.aio.server()
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        member = cluster.router.registry.add(f"grpc://127.0.0.1:{port}", Role.REGULAR, None)
        await until(lambda: "protocol is none of these: sglang-grpc" in member.problem)
        assert await protocols(cluster) == [None]
    finally:
        await server.stop(None)
