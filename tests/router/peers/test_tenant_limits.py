"""A tenant's limits on real processes, and on replicas with a real store."""

import asyncio

from tests.router.observability.test_metrics import generate, until_metric
from tests.support.peers import eventually, two_processes
from tests.support.simulators import until
from tests.support.tenants import key_of, tenant_flags

HANGING = generate(tokens=9, fault={"kind": "hang"})
TENANTS = {"few": {"max_concurrent_requests": 4}, "poor": {"tokens_per_minute": 10}}


async def answers(client, tenant, status):
    return (await client.post("/generate", generate(), **key_of(tenant))).status == status


def hang_on(client):
    return asyncio.create_task(client.post("/generate", HANGING, **key_of("few")))


async def test_processes_share_the_limits_and_a_dead_one_frees_its_places(workers, tmp_path):
    worker, file = workers[0], tenant_flags(tmp_path, **TENANTS)["tenants_file"]
    async with two_processes("--worker-urls", worker.url, "--tenants-file", file) as router:
        one, other = await router.sides()
        for side in one, other:
            await eventually(lambda side=side: answers(side.calls, "few", 200))
        assert await other.calls.metric("tokenway_tokens_total", tenant="few", kind="prompt") == 2
        await one.calls.whole("/generate", generate([5] * 90), **key_of("poor"))
        await eventually(lambda: answers(other.calls, "poor", 429))

        held = [hang_on(await router.client_of(one.child)) for _ in range(4)]
        await worker.until_running(4)
        await eventually(lambda: answers(other.calls, "few", 429))
        await until_metric(other.calls, 4, "tokenway_tenant_open_requests", tenant="few")
        assert await other.calls.metric("tokenway_refusals_total") == 2

        one.child.kill()
        await asyncio.gather(*held, return_exceptions=True)
        await eventually(lambda: answers(other.calls, "few", 200))
        await until(lambda: len({*router.children} - {one.child}) == 2)
        [new] = {*router.children} - {one.child, other.child}
        assert await answers(await router.client_of(new), "poor", 429)

        await worker.until_idle()
        client = await router.client()
        burst = [hang_on(client) for _ in range(30)]
        await until(lambda: sum(r.done() for r in burst) + len(worker.running) == 30)
        assert len(worker.running) in (4, 5)
        for request in burst:
            request.cancel()


async def test_replicas_share_the_limits_except_while_the_store_is_away(
    start, store, tmp_path, monkeypatch
):
    monkeypatch.setattr("tokenway.peers.bus.HEARTBEAT_SECONDS", 0.1)
    flags = tenant_flags(tmp_path, **TENANTS) | {"state_url": store.url}
    one, other = await start(**flags), await start(**flags)
    held = [hang_on(one) for _ in range(4)]
    await one.worker.until_running(4)
    await eventually(lambda: answers(other, "few", 429))

    store.kill()
    await eventually(lambda: answers(other, "few", 200))
    assert await answers(one, "few", 429)
    await one.whole("/generate", generate([5] * 90), **key_of("poor"))
    assert await answers(one, "poor", 429)
    assert await answers(other, "poor", 200)

    await store.start()
    await eventually(lambda: answers(other, "few", 429))
    answer = await other.post("/generate", generate(), **key_of("poor"))
    assert int(answer.headers["Retry-After"]) > 400
    for request in held:
        request.cancel()
    await eventually(lambda: answers(other, "few", 200))
