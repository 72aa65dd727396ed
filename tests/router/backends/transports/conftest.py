from contextlib import AsyncExitStack

import pytest
import uvloop

from tests.router.backends.transports.grpc_server import GrpcServer
from tokenway.backends.address import Endpoint
from tokenway.backends.grpc.channel import TRANSPORTS


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def cleanup():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture(params=TRANSPORTS)
def transport_name(request):
    return request.param


@pytest.fixture
def connect(transport_name, cleanup):
    def connect(port, host="127.0.0.1", **settings):
        transport = TRANSPORTS[transport_name](Endpoint(host, port, **settings))
        cleanup.push_async_callback(transport.close)
        return transport

    return connect


@pytest.fixture
def serve(cleanup):
    async def serve(**settings):
        server = GrpcServer(**settings)
        await server.start()
        cleanup.push_async_callback(server.stop)
        return server

    return serve


@pytest.fixture
async def server(serve):
    return await serve()


@pytest.fixture
def transport(server, connect):
    return connect(server.port)
