from contextlib import AsyncExitStack

import grpc
import pytest

from tokenway.v1.inference_pb2_grpc import InferenceStub


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return request.param


@pytest.fixture
async def open_door(start):
    """Starts a cluster that has a `channel` to its gRPC door, and a stub for it as `door`."""
    async with AsyncExitStack() as stack:

        async def start_with_door(*layout, **options):
            cluster = await start(*layout, grpc_port=0, **options)
            cluster.target = f"127.0.0.1:{cluster.router.grpc_port}"
            channel = grpc.aio.insecure_channel(cluster.target)
            cluster.channel = await stack.enter_async_context(channel)
            cluster.door = InferenceStub(cluster.channel)
            return cluster

        yield start_with_door
