from contextlib import AsyncExitStack

import aiohttp
import pytest

from tests.router.peers.conftest import store, workers
from tests.support.clusters import Cluster
from tests.support.mounts import Mount
from tokenway.cli import router_parser
from tokenway.config import RouterConfig
from tokenway.config.options import read_flags
from tokenway.server import open_router, reloading

__all__ = ["store", "workers"]


@pytest.fixture
def mount(tmp_path):
    return Mount(tmp_path / "mount")


@pytest.fixture
async def serve(monkeypatch):
    """Starts a router from a command line, in this process. It looks at its files often."""
    monkeypatch.setattr(reloading, "_LOOK_SECONDS", 0.03)
    monkeypatch.setattr(reloading, "_CONFIRM_SECONDS", 0.02)
    async with AsyncExitStack() as stack:

        async def start_router(*flags):
            parser = router_parser("tokenway serve", "")
            args = parser.read(["--port", "0", "--prometheus-port", "0", *map(str, flags)])
            opening = open_router(read_flags(args, RouterConfig), parser.file)
            router = await stack.enter_async_context(opening)
            return Cluster(router, [], await stack.enter_async_context(aiohttp.ClientSession()))

        yield start_router
