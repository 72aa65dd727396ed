"""What only the grpcio transport does: unary calls."""

import asyncio

import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError

from tests.router.backends.transports.recorder import until, unused_port

UNARY = "/test.Service/Unary"


@pytest.fixture
def transport_name():
    return "grpcio"


async def code_of(call):
    with pytest.raises(AioRpcError) as failure:
        await call
    return failure.value.code()


async def test_a_unary_call_carries_the_metadata(server, connect):
    transport = connect(server.port, metadata=(("authorization", "key"),))
    assert await transport.call(UNARY, b"sent with ", timeout=5) == b"sent with key"


async def test_a_unary_call_keeps_its_deadline(transport):
    assert await code_of(transport.call(UNARY, b"hold", 0.05)) is StatusCode.DEADLINE_EXCEEDED


async def test_closing_fails_a_unary_call_and_does_not_cancel_its_caller(server, transport):
    call = asyncio.create_task(transport.call(UNARY, b"hold", timeout=20))
    await until(lambda: server.holding)
    await transport.close()
    assert await code_of(call) is StatusCode.UNAVAILABLE
    assert await code_of(transport.call(UNARY, b"", timeout=20)) is StatusCode.UNAVAILABLE


async def test_cancelling_the_caller_stays_a_cancellation(server, transport):
    call = asyncio.create_task(transport.call(UNARY, b"hold", timeout=20))
    await until(lambda: server.holding)
    call.cancel()
    await asyncio.wait([call])
    assert call.cancelled()


async def test_a_proxy_in_the_environment_is_ignored(server, connect, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{unused_port()}")
    monkeypatch.setenv("no_grpc_proxy", "other.test")
    assert await connect(server.port).call(UNARY, b"direct", timeout=5) == b"direct"
