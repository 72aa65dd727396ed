from contextlib import AsyncExitStack

import pytest

from lib.engine_checks import engines
from tests.support.clusters import open_cluster


@pytest.fixture(scope="session")
def embedded_url(tmp_path_factory):
    with engines.embedded(tmp_path_factory.mktemp("embedded")) as url:
        yield url


@pytest.fixture
async def route_to():
    """Starts a router, and registers one worker or a pair. An engine may still be starting."""
    async with AsyncExitStack() as stack:

        async def start(*urls, **flags):
            roles = ["regular"] if len(urls) == 1 else ["prefill", "decode"]
            layout = "single" if len(urls) == 1 else "pair"
            opening = open_cluster(None, layout, count=0, strict_outputs=True, **flags)
            cluster = await stack.enter_async_context(opening)
            for url, role in zip(urls, roles, strict=True):
                await cluster.whole("/workers", {"url": url, "worker_type": role})
            return cluster

        yield start


@pytest.fixture
async def reference(route_to, embedded_url):
    """A router over the embedded model, which shares no code with the engines."""
    return await route_to(embedded_url)
