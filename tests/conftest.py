from contextlib import AsyncExitStack

import pytest
import uvloop
from hypothesis import settings

from tests.support.clusters import open_cluster
from tests.support.tiny_model import write_tiny_model
from tokenway_pipeline.model.tokenizer import Tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    return Tokenizer.load(tiny_model)


@pytest.fixture(params=["http2", "grpcio"])
def transport(request):
    return request.param


@pytest.fixture(params=["single", "pair"])
def layout(request):
    return request.param


@pytest.fixture
async def start(tiny_model):
    """Starts a router over simulators. Both stop when the test ends."""
    async with AsyncExitStack() as stack:

        async def start_cluster(layout="single", *, model=tiny_model, **options):
            return await stack.enter_async_context(open_cluster(model, layout, **options))

        yield start_cluster


@pytest.fixture
async def cluster(start, layout, transport):
    """Each layout on each transport."""
    return await start(layout, grpc_transport=transport)


@pytest.fixture
async def single(start):
    return await start()
