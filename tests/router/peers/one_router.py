"""What two processes, and two replicas, must both do. A side has clients: `calls` and `waits`."""

import asyncio
from urllib.parse import quote

from tests.support.peers import eventually
from tests.support.routing import body, ids, route
from tests.support.simulators import until

ENDLESS = 4000
SLOW = {"decode_step_seconds": 0.02, "context_length": 8192}


async def listed(client, field="url"):
    return [worker[field] for worker in (await client.get("/workers")).json["workers"]]


async def loads_are(client, total):
    async def are():
        return sum(await listed(client, "load")) == total

    await eventually(are)


async def begin(client, workers, **fields):
    """A request that runs until it is aborted."""
    before = sum(len(worker.running) for worker in workers)
    request = asyncio.create_task(client.whole("/generate", body([5, 6], ENDLESS, **fields)))
    await until(lambda: sum(len(worker.running) for worker in workers) > before)
    return request


async def was_aborted(request):
    return (await request)["meta_info"]["finish_reason"]["type"] == "abort"


async def share_the_worker_list(one, other, workers):
    first, second = workers
    added = await one.calls.whole("/workers", {"url": first.url})
    assert (await route(other.calls, [1, 2]))["worker"] == first.url
    await other.calls.whole("/workers", {"url": second.url})
    assert (await other.calls.call("DELETE", f"/workers/{added['id']}")).status == 200
    assert await listed(one.calls) == [second.url]
    await one.calls.whole("/workers", {"url": first.url})
    assert await listed(other.calls, "is_healthy") == [True, True]


async def share_aborts_and_loads(one, other, workers):
    for here, there in (one, other), (other, one):
        request = await begin(here.waits, workers, rid="wanted")
        await loads_are(there.calls, 1)
        assert await there.calls.whole("/abort_request", {"rid": "wanted"}) == {"aborted": 1}
        assert await was_aborted(request)
        await loads_are(there.calls, 0)
        await until(lambda: not any(worker.running for worker in workers))
    for odd in b'{"rid": "\\ud800"}', b'{"rid": "nobody\'s"}':
        assert (await one.calls.post("/abort_request", odd)).status < 500
    requests = [await begin(side.waits, workers) for side in (one, other)]
    assert await one.calls.whole("/abort_request", {"abort_all": True}) == {"aborted": 2}
    assert all([await was_aborted(request) for request in requests])
    await until(lambda: not any(worker.running for worker in workers))


async def share_a_drain(one, other, workers):
    kept, left = workers
    path = "/workers/" + quote(left.url, safe="")
    await one.calls.whole("/remove_worker", {"url": kept.url})
    here = await begin(one.waits, workers, rid="here")
    there = await begin(other.waits, workers, rid="there")
    await one.calls.whole("/workers", {"url": kept.url})
    await one.calls.call("DELETE", path)
    for load, rid, request in (2, "here", here), (1, "there", there):
        for side in one, other:
            answer = (await side.calls.get("/workers")).json
            [row] = answer["draining"]
            assert (row["url"], row["load"], row["is_draining"]) == (left.url, load, True)
            assert ([w["url"] for w in answer["workers"]], answer["total"]) == ([kept.url], 1)
            assert (await side.calls.get("/list_workers")).json == {"urls": [kept.url]}
            for name in path, "/workers/" + row["id"]:
                assert (await side.calls.get(name)).json == row
        await one.calls.whole("/abort_request", {"rid": rid})
        assert await was_aborted(request)
    assert (await one.calls.get("/workers")).json["draining"] == []
    assert (await one.calls.get(path)).status == 404
    await one.calls.whole("/workers", {"url": left.url})
    await until(lambda: not any(worker.running for worker in workers))


async def share_a_forced_removal(one, other, workers):
    for removed_before in False, True:
        request = await begin(other.waits, workers, rid="moving")
        left, taker = sorted(workers, key=lambda worker: not worker.running)
        path = "/workers/" + quote(left.url, safe="")
        if removed_before:
            await one.calls.call("DELETE", path)
        assert (await one.calls.call("DELETE", path + "?force=true")).json["moved"] == 1
        await taker.until_running()
        await left.until_idle()
        await one.calls.whole("/abort_request", {"rid": "moving"})
        assert await was_aborted(request)
        await one.calls.whole("/workers", {"url": left.url})


async def share_the_pause(one, other, workers):
    running = await begin(other.waits, workers)
    await one.calls.whole("/pause_generation", {})
    assert await was_aborted(running)
    held = asyncio.create_task(route(other.waits, [1, 2]))
    await until_paused(other.calls)
    await one.calls.whole("/continue_generation", {})
    await held

    finishing = asyncio.create_task(other.waits.whole("/generate", body([5, 6], 15)))
    await until(lambda: any(worker.running for worker in workers) or finishing.done())
    await one.calls.whole("/pause_generation", {"mode": "wait"})
    assert not any(worker.running for worker in workers)
    assert not await was_aborted(finishing)
    await other.calls.whole("/continue_generation", {})


async def share_retractions_and_versions(one, other, workers):
    late, early = workers
    request = asyncio.create_task(other.waits.whole("/generate", body([5, 6], 25)))
    made = sum(worker.tokens_generated for worker in workers)
    await until(lambda: sum(worker.tokens_generated for worker in workers) > made)
    assert (await one.calls.whole("/pause_generation", {"mode": "retract"}))["retracted"] == 1
    early.set_weight_version("2")
    answer = await one.calls.whole("/continue_generation", {"weight_version": "2"})
    assert (answer["behind"], answer["failed"]) == ([late.url], [])
    spans = (await request)["meta_info"]["weight_versions"]
    assert ([span["version"] for span in spans], spans[-1]["end"]) == (["default", "2"], 25)
    assert {(await route(other.calls, ids(n)))["worker"] for n in range(10, 14)} == {early.url}
    early.set_weight_version("default")
    await other.calls.whole("/continue_generation", {})

    request = await begin(other.waits, workers, rid="step-7-a")
    assert await one.calls.whole("/abort_request", {"rid_prefix": "step-7"}) == {"aborted": 1}
    assert await was_aborted(request)


async def until_paused(client):
    """Until a request waits at the pause."""

    async def waits():
        return (await client.get("/status")).json["waiting_requests"]

    await eventually(waits)


async def share_prefixes(one, other):
    for seed in range(3):
        chosen = await route(one.calls, ids(seed))
        await await_updates(one, other)
        again = await route(other.calls, ids(seed))
        assert (again["worker"], again["cached_tokens"]) == (chosen["worker"], 256)
    await await_updates(other, one)
    await one.calls.whole("/flush_cache", {})
    assert (await route(other.calls, ids(0)))["cached_tokens"] == 0


async def await_updates(sender, receiver):
    """A load that has come and gone shows that the sender's earlier updates have arrived."""
    await loads_are(receiver.calls, 0)
    request = asyncio.create_task(sender.waits.whole("/generate", body([7], ENDLESS, rid="marker")))
    await loads_are(receiver.calls, 1)

    async def is_aborted():
        return (await sender.calls.whole("/abort_request", {"rid": "marker"}))["aborted"]

    await eventually(is_aborted)
    await request
    await loads_are(receiver.calls, 0)
