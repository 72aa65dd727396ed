"""During an upgrade, a replica of the first release works beside one of today's."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import pytest

from tests.router.peers import one_router
from tests.router.peers.one_router import listed, until_paused
from tests.support.clusters import Cluster
from tests.support.revisions import FIRST_RELEASE, export, router_of
from tests.support.routing import route
from tokenway.config import RouterConfig
from tokenway.server import open_router


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    try:
        return export(FIRST_RELEASE, tmp_path_factory.mktemp("first-release"))
    except LookupError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("order", [("old", "new"), ("new", "old")], ids="-then-".join)
async def test_two_releases_share_workers_aborts_and_the_pause(old_source, store, workers, order):
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())

        async def start(release):
            if release == "old":
                router = router_of(old_source, "--state-url", store.url)
            else:
                router = open_router(RouterConfig(port=0, prometheus_port=0, state_url=store.url))
            client = Cluster(await stack.enter_async_context(router), [], session)
            return SimpleNamespace(calls=client, waits=client)

        first = await start(order[0])
        for worker in workers:
            await first.calls.whole("/workers", {"url": worker.url})
        await first.calls.whole("/pause_generation", {})

        # The one that joins takes the workers and the pause from the other.
        second = await start(order[1])
        assert await listed(second.calls, "is_healthy") == [True, True]
        held = asyncio.create_task(route(second.waits, [1, 2]))
        await until_paused(second.calls)
        await first.calls.whole("/continue_generation", {})
        await held

        for worker in workers:
            await second.calls.whole("/remove_worker", {"url": worker.url})
        assert await listed(first.calls) == []
        await one_router.share_the_worker_list(first, second, workers)
        await one_router.share_aborts_and_loads(first, second, workers)
        await one_router.share_the_pause(first, second, workers)
        await one_router.share_prefixes(first, second)

        # What the first release cannot do is done in the nearest way, or named.
        old, new = (first, second) if order[0] == "old" else (second, first)
        request = await one_router.begin(old.waits, workers, rid="7-a")
        answer = await new.calls.post("/abort_request", {"rid_prefix": "7-"})
        assert (answer.status, "rid_prefix" in answer.json["failed"][0]["error"]) == (504, True)
        assert (await new.calls.whole("/pause_generation", {"mode": "retract"}))["aborted"] == 1
        assert await one_router.was_aborted(request)
        answer = await new.calls.whole("/continue_generation", {"weight_version": "default"})
        assert "weight_version" in answer["failed"][0]["error"]
        await route(old.calls, [1, 2])
