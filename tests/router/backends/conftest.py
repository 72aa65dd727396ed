from contextlib import AsyncExitStack

import pytest


@pytest.fixture
async def join():
    """Starts a worker and registers it, with `fields` beside its URL."""
    async with AsyncExitStack() as stack:

        async def start_and_register(cluster, starting, worker_type="regular", **fields):
            worker = await stack.enter_async_context(starting)
            await cluster.whole(
                "/workers", {"url": worker.url, "worker_type": worker_type, **fields}
            )
            cluster.workers.append(worker)
            return worker

        yield start_and_register
