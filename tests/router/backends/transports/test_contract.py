"""Both transports must do the same, call for call, against a real grpcio server."""

import asyncio
import json
import socket
import sys

import pytest
from grpc import StatusCode

from tests.router.backends.transports import grpc_server
from tests.router.backends.transports.grpc_server import patterned
from tests.router.backends.transports.recorder import Recorder, start, until, unused_port
from tokenway.backends.transports.interface import MAX_MESSAGE_BYTES


def as_json(*values):
    return json.dumps(values).encode()


async def assert_echoes(transport):
    call = await start(transport, "Echo", b"hello").closed()
    assert (call.messages, call.closes) == ([b"hello"], [(StatusCode.OK, "")])


async def hold(transport, count=1):
    calls = [start(transport, "Hold") for _ in range(count)]
    await until(lambda: all(call.messages for call in calls))
    return calls


async def assert_finish(server, held):
    server.release.set()
    for call in held:
        await call.closed()
        assert (call.messages, call.code) == ([b"first", b"last"], StatusCode.OK)


async def test_messages_arrive_whole_and_in_order(transport):
    sizes = [0, 1, 60, 16_379, 16_380, 16_384, 0, 70_000, 200_000, *[60] * 200]
    call = await start(transport, "Sizes", as_json(*sizes)).closed()
    assert call.messages == [patterned(size) for size in sizes]
    assert {type(message) for message in call.messages} == {bytes}
    assert call.code is StatusCode.OK


async def test_a_call_can_end_without_a_message(transport):
    call = await start(transport, "Sizes", as_json()).closed()
    assert (call.messages, call.code) == ([], StatusCode.OK)


async def test_calls_share_one_connection(server, transport):
    await asyncio.gather(*(assert_echoes(transport) for _ in range(20)))
    await assert_echoes(transport)
    assert len(server.peers) == 1


@pytest.mark.parametrize("messages", [0, 2])
async def test_every_status_is_passed_on(transport, messages):
    for code in set(StatusCode) - {StatusCode.OK}:
        call = await start(transport, "Fail", as_json(messages, code.name, "why")).closed()
        assert (call.messages, call.closes) == ([b"before"] * messages, [(code, "why")])


async def test_details_keep_every_character(transport):
    for details in ["", "100% naïve\n模型 🙂 %41 a+b", "long " * 10_000]:
        call = await start(transport, "Fail", as_json(0, "INVALID_ARGUMENT", details)).closed()
        assert call.closes == [(StatusCode.INVALID_ARGUMENT, details)]


async def test_an_unknown_method_is_unimplemented(transport):
    call = await start(transport, "Missing", patterned(6_000_000)).closed()
    assert call.code is StatusCode.UNIMPLEMENTED
    await assert_echoes(transport)


async def test_large_messages_go_both_ways_at_once(transport):
    requests = [patterned(size) for size in (20_000_000, 5_000_001, 3)]
    calls = [start(transport, "Echo", request) for request in requests]
    for call, request in zip(calls, requests, strict=True):
        await call.closed()
        assert call.code is StatusCode.OK
        assert [message == request for message in call.messages] == [True]


async def test_a_request_past_the_cap_is_refused(transport):
    call = start(transport, "Echo", bytes(MAX_MESSAGE_BYTES + 1))
    assert not call.closes
    assert (await call.closed()).code is StatusCode.RESOURCE_EXHAUSTED


async def test_metadata_goes_on_every_call(server, connect):
    transport = connect(server.port, metadata=(("authorization", "Bearer " + "k" * 300),))
    for _ in range(2):
        call = await start(transport, "Metadata").closed()
        assert json.loads(call.messages[0])["authorization"] == "Bearer " + "k" * 300


async def test_an_ipv6_host_needs_no_brackets(serve, connect):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    server = await serve(address="[::1]:0")
    await assert_echoes(connect(server.port, host="::1"))


async def test_cancel_reaches_the_server_and_silences_the_listener(server, transport):
    cancelled, neighbour = await hold(transport, 2)
    cancelled.stream.cancel()
    await until(lambda: server.holding == 1)
    for repeated in ("cancel", "pause", "resume"):
        getattr(cancelled.stream, repeated)()
    await assert_finish(server, [neighbour])
    assert (cancelled.messages, cancelled.closes) == ([b"first"], [])


async def test_cancel_before_connecting_leaves_nothing_running(server, transport):
    call = start(transport, "Hold")
    call.stream.cancel()
    await assert_echoes(transport)
    await until(lambda: server.holding == 0)
    assert (call.messages, call.closes) == ([], [])


async def test_cancel_reaches_a_server_that_has_not_answered(server, transport):
    calls = [start(transport, "Queue") for _ in range(30)]
    await until(lambda: server.holding == 30)
    for call in calls:
        call.stream.cancel()
    await until(lambda: server.holding == 0)
    assert not any(call.closes for call in calls)


async def test_a_listener_can_cancel_and_open_calls(transport):
    class Impatient(Recorder):
        def on_message(self, message):
            super().on_message(message)
            self.stream.cancel()
            self.successor = start(transport, "Echo", b"next")

    call = start(transport, "Sizes", as_json(*[5] * 50), Impatient())
    await until(lambda: call.messages)
    assert (await call.successor.closed()).messages == [b"next"]
    assert (len(call.messages), call.closes) == (1, [])


async def test_a_storm_of_cancels_spares_the_other_calls(server, transport):
    survivors = await hold(transport, 2)
    for _ in range(15):
        for call in [start(transport, "Hold") for _ in range(100)]:
            call.stream.cancel()
        await assert_echoes(transport)
    await until(lambda: server.holding == 2)
    await assert_finish(server, survivors)


async def test_pause_holds_back_one_call_and_not_its_neighbour(server, transport):
    paused = start(transport, "Flood", b"600")
    paused.stream.pause()
    await until(lambda: server.flooded_bytes)
    neighbour = await start(transport, "Sizes", as_json(*[20_000] * 300)).closed()
    assert (len(neighbour.messages), neighbour.code) == (300, StatusCode.OK)
    assert server.flooded_bytes <= 256 * 1024
    assert not paused.closes

    paused.stream.resume()
    assert (await paused.closed()).code is StatusCode.OK
    assert [int.from_bytes(message[-4:]) for message in paused.messages] == list(range(600))


async def test_a_listener_that_raises_ends_only_its_own_call(server, transport, caplog):
    class Broken(Recorder):
        def on_message(self, message):
            raise ValueError("private text")

        def on_close(self, code, details):
            super().on_close(code, details)
            raise KeyError

    neighbours = await hold(transport)
    broken = await start(transport, "Hold", recorder=Broken()).closed()
    assert broken.closes == [
        (StatusCode.INTERNAL, "in the router, handling a message raised ValueError")
    ]
    assert {ValueError, KeyError} <= {r.exc_info[0] for r in caplog.records if r.exc_info}
    await until(lambda: server.holding == 1)
    await assert_finish(server, neighbours)


async def test_a_low_stream_limit_fails_no_call(serve, connect):
    server = await serve(options=[("grpc.max_concurrent_streams", 2)])
    transport = connect(server.port)

    async def one_after_another():
        for _ in range(5):
            await assert_echoes(transport)

    await asyncio.gather(*(one_after_another() for _ in range(20)))


async def test_a_killed_server_ends_its_calls_and_its_successor_is_used(serve, connect):
    process = await asyncio.create_subprocess_exec(
        sys.executable, grpc_server.__file__, stdout=asyncio.subprocess.PIPE
    )
    try:
        port = int(await process.stdout.readline())
        transport = connect(port)
        calls = await hold(transport, 3)
    finally:
        process.kill()
        await process.wait()
    for call in [*calls, start(transport, "Echo")]:
        assert (await call.closed()).code is StatusCode.UNAVAILABLE

    await serve(address=f"127.0.0.1:{port}")
    async with asyncio.timeout(5):
        while (await start(transport, "Echo").closed()).code is StatusCode.UNAVAILABLE:
            await asyncio.sleep(0.02)
    await assert_echoes(transport)


async def test_a_graceful_shutdown_lets_open_calls_finish(server, transport):
    held = await hold(transport, 2)
    stopping = asyncio.create_task(server.stop(grace=20))
    async with asyncio.timeout(5):
        while (late := await start(transport, "Echo").closed()).code is StatusCode.OK:
            pass
    assert late.code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)
    await assert_finish(server, held)
    await stopping


async def test_a_refused_connection_is_unavailable(connect):
    port = unused_port()
    call = start(connect(port, metadata=(("authorization", "hunter2"),)), "Echo")
    assert not call.closes
    assert (await call.closed()).code is StatusCode.UNAVAILABLE
    assert f"127.0.0.1:{port}" in call.details
    assert "hunter2" not in call.details


async def test_a_silent_server_runs_into_the_connect_timeout(connect):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        transport = connect(silent.getsockname()[1], connect_timeout=0.2)
        async with asyncio.timeout(5):
            call = await start(transport, "Echo").closed()
    assert call.code is StatusCode.UNAVAILABLE


async def test_close_ends_open_calls_and_later_ones(server, transport):
    flowing, paused = await hold(transport, 2)
    paused.stream.pause()
    await transport.close()
    assert flowing.closes == paused.closes == [(StatusCode.UNAVAILABLE, "the transport is closed")]
    await until(lambda: server.holding == 0)
    late = start(transport, "Echo")
    assert not late.closes
    assert (await late.closed()).closes == flowing.closes


@pytest.mark.parametrize("delay", [None, 0.02])
async def test_close_ends_calls_that_wait_for_a_connection(connect, delay):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        transport = connect(silent.getsockname()[1])
        call = start(transport, "Echo")
        if delay:
            await asyncio.sleep(delay)
        await transport.close()
    assert call.closes == [(StatusCode.UNAVAILABLE, "the transport is closed")]
