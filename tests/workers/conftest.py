from contextlib import AsyncExitStack

import pytest

from tests.support.simulators import simulator
from tests.support.tiny_model import write_tiny_model
from tests.workers.client import Client
from tests.workers.http_client import HttpClient


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start(folder, stack):
    """Starts a simulator with these flags, and gives it with a client."""

    async def start(**flags):
        worker = await stack.enter_async_context(simulator(folder, **flags))
        return worker, await stack.enter_async_context(Client(worker.port))

    return start


@pytest.fixture
async def client(start):
    return (await start())[1]


@pytest.fixture
def start_http(folder, stack):
    async def start_http(**flags):
        worker = await stack.enter_async_context(simulator(folder, protocol="http", **flags))
        return worker, await stack.enter_async_context(HttpClient(worker.url))

    return start_http


@pytest.fixture
async def http(start_http):
    return (await start_http())[1]
