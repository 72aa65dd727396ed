import asyncio

import grpc

from tests.router.api.grpc.support import generate
from tests.support.peers import eventually, two_processes
from tests.support.processes import free_port
from tests.support.simulators import Fault, simulator
from tokenway.v1.inference_pb2 import AbortRequest
from tokenway.v1.inference_pb2_grpc import InferenceStub


async def test_processes_share_the_port_and_an_abort_finds_a_call_on_either(tiny_model):
    port, channels = free_port(), []
    async with (
        simulator(tiny_model, faults=[Fault("hang")]) as worker,
        two_processes("--grpc-port", port, "--worker-urls", worker.url) as router,
    ):

        async def each_has_a_connection():
            own_connection = [("grpc.use_local_subchannel_pool", 1)]
            channels.append(grpc.aio.insecure_channel(f"127.0.0.1:{port}", own_connection))
            await channels[-1].channel_ready()
            return all(
                any(c.laddr.port == port and c.raddr for c in child.net_connections())
                for child in router.children
            )

        async def each_is_ready():
            answers = [await client.get("/readiness") for client in clients]
            return all(answer.status == 200 for answer in answers)

        clients = [await router.client_of(child) for child in router.children]
        await eventually(each_is_ready)
        await eventually(each_has_a_connection)
        stubs = [InferenceStub(channel) for channel in channels]
        calls = [stub.Generate(generate(rid="r")) for stub in stubs]
        await worker.until_running(len(calls))
        assert (await stubs[0].Abort(AbortRequest(rid="r"))).aborted == len(calls)
        replies = await asyncio.gather(*calls)
        assert {reply.choices[0].finish_reason for reply in replies} == {"abort"}
        await asyncio.gather(*(channel.close() for channel in channels))
