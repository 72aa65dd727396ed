import pytest

from tests.router.peers.one_router import SLOW
from tests.support.peers import Store
from tests.support.simulators import simulator


@pytest.fixture
async def store(tmp_path):
    store = Store(tmp_path)
    await store.start()
    yield store
    store.kill()


@pytest.fixture
async def workers(tiny_model):
    async with simulator(tiny_model, **SLOW) as first, simulator(tiny_model, **SLOW) as second:
        yield first, second
