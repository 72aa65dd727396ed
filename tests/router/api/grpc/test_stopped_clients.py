"""The door's limits on clients that stop sending or reading."""

import asyncio

import grpc

from tests.router.api.grpc.support import ask, failure, generate
from tests.router.api.grpc.test_calls import NO_READ_AHEAD
from tests.support.simulators import until
from tokenway.api.grpc.standard import SERVICE

LIMIT = 0.4


async def test_a_call_without_its_message_and_a_silent_connection_are_ended(open_door):
    cluster = await open_door(stream_body_stall_timeout_secs=LIMIT, header_read_timeout_secs=LIMIT)
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.router.grpc_port)
    call = cluster.channel.stream_stream(f"/{SERVICE}/Generate")()
    code, details, _ = await failure(call.read())
    assert (code, "--stream-body-stall-timeout-secs" in details) == ("DEADLINE_EXCEEDED", True)
    await asyncio.wait_for(reader.read(), 10)
    writer.close()


async def test_an_idle_connection_is_closed_and_one_with_a_long_call_is_not(open_door):
    limits = {"idle_connection_timeout_secs": LIMIT, "reply_stall_timeout_secs": LIMIT}
    cluster = await open_door(sim={"decode_step_seconds": LIMIT}, **limits)
    reply = await ask(cluster, generate(3, params={"ignore_eos": True}), stream=True)
    assert reply.usage.completion_tokens == 3
    await until(lambda: cluster.channel.get_state() is grpc.ChannelConnectivity.IDLE)


async def test_a_reader_that_stops_loses_its_call_and_frees_the_worker(open_door):
    cluster = await open_door(reply_stall_timeout_secs=LIMIT, sim={"context_length": 1 << 20})
    request = generate(
        1_000_000, params={"ignore_eos": True}, return_logprob=True, top_logprobs_num=20
    )
    async with grpc.aio.insecure_channel(cluster.target, NO_READ_AHEAD) as channel:
        call = channel.unary_stream(f"/{SERVICE}/GenerateStream")(request.SerializeToString())
        await cluster.worker.until_running()
        await cluster.until_idle()
        assert not cluster.router.exchanges.clients

        async def read_all():
            async for _ in call:
                pass

        code, *_ = await asyncio.wait_for(failure(read_all()), 10)
        assert code == "DEADLINE_EXCEEDED"
