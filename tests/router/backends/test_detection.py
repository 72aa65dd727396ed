import grpc
import pytest

from tests.support.simulators import simulator, until
from tests.support.vllm_worker import continuation, vllm_worker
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


async def test_a_worker_may_come_up_late_and_come_back_as_another_engine(start, tiny_model):
    cluster = await start(count=0, health_check_interval_secs=0.05)
    async with simulator(tiny_model) as gone:
        pass
    member = cluster.router.registry.add(gone.url, Role.REGULAR, None)
    await until(lambda: member.unreachable)
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 2}}
    async with simulator(tiny_model, port=gone.port):
        await until(lambda: member.worker.healthy)
        await cluster.whole("/generate", body)
    async with vllm_worker(tiny_model, gone.port):
        await until(lambda: member.worker.profile.pairs_in_sequence and member.worker.healthy)
        assert await protocols(cluster) == ["vllm-grpc"]
        assert (await cluster.whole("/generate", body))["output_ids"] == continuation([5], 2)
