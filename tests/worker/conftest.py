from contextlib import AsyncExitStack

import pytest

from tests.support.simulators import simulator
from tests.support.tiny_model import write_tiny_model
from tests.worker.checkpoints import write_checkpoint
from tests.worker.client import Client
from tests.worker.http_client import HttpClient
from tokenway_worker.engines.embedded.engine import EmbeddedModel
from tokenway_worker.serving import serve
from tokenway_worker.settings import WorkerSettings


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


@pytest.fixture
def weights(tmp_path):
    return write_checkpoint(tmp_path)


@pytest.fixture
def start_model(tmp_path, stack):
    """Serves the checkpoint in `tmp_path`, and gives a client and the bootstrap port."""

    async def start_model(**flags):
        settings = WorkerSettings(
            model_path=str(tmp_path), port=0, disaggregation_bootstrap_port=0, **flags
        )
        serving = await stack.enter_async_context(serve(EmbeddedModel(settings), settings))
        bound = serving.worker.settings
        client = await stack.enter_async_context(Client(bound.port))
        return client, bound.disaggregation_bootstrap_port

    return start_model


@pytest.fixture
async def model(weights, start_model):
    return (await start_model(random_seed=0))[0]
