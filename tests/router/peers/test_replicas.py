import asyncio
import json
import logging
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import pytest
from msgspec import msgpack

from tests.router.peers import one_router
from tests.router.peers.one_router import await_updates, begin, listed, loads_are
from tests.support.clusters import Cluster
from tests.support.docs import example
from tests.support.peers import PASSWORD, eventually, two_processes
from tests.support.routing import ids, route
from tests.support.simulators import simulator, until
from tokenway.api.warnings import WARNING_HEADER
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.server import open_router

KEY, CHANNEL = "tokenway:v1:default:workers", "tokenway:v1:default:messages:0"
STICKY = {"policy": "manual", "assignment_mode": "min_group"}


@pytest.fixture
async def replica(store):
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())

        async def start_replica(state_url=store.url, **flags):
            own = await stack.enter_async_context(AsyncExitStack())
            config = RouterConfig(port=0, prometheus_port=0, state_url=state_url, **flags)
            client = Cluster(await own.enter_async_context(open_router(config)), [], session)
            return SimpleNamespace(calls=client, waits=client, stop=own.aclose)

        yield start_replica


async def until_listed(side, *workers):
    async def is_listed():
        return sorted(await listed(side.calls)) == sorted(worker.url for worker in workers)

    await eventually(is_listed)


def stored(store):
    return {url: json.loads(text) for url, text in store.client.hgetall(KEY).items()}


async def test_two_replicas_are_one_router(replica, workers):
    one, other = await replica(), await replica()
    await one_router.share_the_worker_list(one, other, workers)
    await one_router.share_aborts_and_loads(one, other, workers)
    await one_router.share_a_forced_removal(one, other, workers)
    await one_router.share_the_pause(one, other, workers)
    await one_router.share_retractions_and_versions(one, other, workers)
    await one_router.share_prefixes(one, other)


async def test_a_new_replica_keeps_to_the_required_weights(replica, workers):
    first = await replica()
    workers[1].set_weight_version("2")
    for worker in workers:
        await first.calls.whole("/workers", {"url": worker.url})
    await first.calls.whole("/continue_generation", {"weight_version": "2"})
    late = await replica()
    assert {(await route(late.calls, ids(n)))["worker"] for n in range(4)} == {workers[1].url}


async def test_a_replica_that_fell_silent_is_named_until_it_is_taken_for_dead(
    replica, store, workers, monkeypatch
):
    monkeypatch.setattr("tokenway.peers.bus.HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr("tokenway.peers.bus._HEARTBEATS_TO_PRESUME_DEAD", 10**6)
    one = await replica()
    envelope = {"sender": "frozen/only/", "to": "", "kind": "Alive", "body": {}}
    store.client.publish(CHANNEL, msgpack.encode(envelope))

    async def pause():
        return await one.calls.post("/pause_generation", {})

    async def answers(status):
        return (await pause()).status == status

    await eventually(lambda: answers(504))
    assert [failure["process"] for failure in (await pause()).json["failed"]] == ["frozen/only"]
    added = await one.calls.whole("/workers", {"url": workers[0].url})
    assert (
        added["failed"]
        == (await one.calls.whole("/remove_worker", {"url": added["url"]}))["failed"]
        != []
    )
    monkeypatch.setattr("tokenway.peers.bus._HEARTBEATS_TO_PRESUME_DEAD", 0)
    await eventually(lambda: answers(200))


async def test_a_new_replica_starts_with_the_workers_and_their_prefixes(replica, workers):
    first = await replica()
    for worker in workers:
        await first.calls.whole("/workers", {"url": worker.url})
    chosen = [(await route(first.calls, ids(seed)))["worker"] for seed in range(2)]
    late = await replica()
    for seed in 1, 0:
        again = await route(late.calls, ids(seed))
        assert (again["worker"], again["cached_tokens"]) == (chosen[seed], 256)


async def test_no_request_fails_without_the_store_and_changes_catch_up(
    replica, store, workers, tiny_model, caplog, monkeypatch
):
    monkeypatch.setattr("tokenway.peers.bus.HEARTBEATS_TO_EXPIRE", 60)  # for a slow restart
    caplog.set_level(logging.DEBUG, "tokenway")
    kept, removed = workers
    one, other = await replica(), await replica()
    for worker in workers:
        await one.calls.whole("/workers", {"url": worker.url})
    streams = [await begin(side.waits, workers) for side in (one, other)]
    store.kill()
    await asyncio.gather(*(route(side.calls, ids(n)) for n in range(10) for side in (one, other)))
    assert not any(stream.done() for stream in streams)

    async with simulator(tiny_model) as added:
        # These wait for the other replica, which hears of them when the store is back.
        changes = asyncio.gather(
            one.calls.whole("/remove_worker", {"url": removed.url}),
            other.calls.whole("/workers", {"url": added.url}),
            one.calls.whole("/abort_request", {"abort_all": True}),
        )
        await until_listed(one, kept)
        await until_listed(other, kept, removed, added)
        await store.start()
        assert (await changes)[2] == {"aborted": 2}
        for side in one, other:
            await until_listed(side, kept, added)
        await asyncio.gather(*streams)
        await until(lambda: len(stored(store)) == 3 and "removed" in stored(store)[removed.url])
        for side in one, other:
            await side.stop()
        await until_listed(await replica(), kept, added)
    assert PASSWORD not in caplog.text


async def test_replicas_that_start_without_the_store_agree_when_it_comes(replica, store, workers):
    store.kill()
    one, other = await replica(**STICKY), await replica(**STICKY)
    for side in one, other:
        for worker in workers:
            await side.calls.whole("/workers", {"url": worker.url})
    chosen = {key: (await route(one.calls, [1], key=key))["worker"] for key in "abcd"}
    assert "--state-url" in (await other.calls.post("/pause_generation")).headers[WARNING_HEADER]
    assert await one.calls.metric("tokenway_store_connected") == 0
    await store.start()
    await until(lambda: one.calls.router.pipeline.traffic.paused)
    assert WARNING_HEADER not in (await one.calls.post("/continue_generation")).headers
    assert await one.calls.metric("tokenway_store_connected") == 1
    await await_updates(one, other)
    assert {key: (await route(other.calls, [1], key=key))["worker"] for key in "badc"} == chosen


async def test_routing_keys_are_common(replica, workers):
    one, other = await replica(**STICKY), await replica(**STICKY)
    for worker in workers:
        await one.calls.whole("/workers", {"url": worker.url})
    chosen = {key: (await route(one.calls, [1], key=key))["worker"] for key in "abcd"}
    await await_updates(one, other)
    for side in other, await replica(**STICKY):
        assert {key: (await route(side.calls, [1], key=key))["worker"] for key in "badc"} == chosen


async def test_a_new_key_that_reaches_two_replicas_at_once_gets_one_worker(replica, workers):
    sides = await replica(policy="manual"), await replica(policy="manual")
    for worker in workers:
        await sides[0].calls.whole("/workers", {"url": worker.url})
    used = set()
    for key in map(str, range(24)):
        legs = await asyncio.gather(*(route(side.calls, [1], key=key) for side in sides))
        assert legs[0]["worker"] == legs[1]["worker"]
        used.add(legs[0]["worker"])
    assert len(used) == 2


async def test_processes_and_replicas_combine_and_a_dead_ones_load_expires(replica, store, workers):
    near = await replica()
    command = example("scaling.md", "--state-url").removeprefix("tokenway serve ")
    flags = [store.url if word.startswith("redis://") else word for word in command.split()]
    async with two_processes(*flags) as router:
        far, _ = await router.sides()
        await one_router.share_the_worker_list(near, far, workers)
        await one_router.share_aborts_and_loads(near, far, workers)
        await one_router.share_a_drain(near, far, workers)
        await one_router.share_prefixes(near, far)
        lost = await begin(far.waits, workers)
        await loads_are(near.calls, 1)
        for process in router.process, *router.children:
            process.kill()
        await asyncio.gather(lost, return_exceptions=True)
        await loads_are(near.calls, 0)


async def test_a_flags_worker_is_not_stored_and_a_restart_brings_it_back(replica, store, workers):
    flags = {"worker_urls": [workers[0].url]}
    one, same_flags, no_flags = await replica(**flags), await replica(**flags), await replica()
    assert (await listed(no_flags.calls), stored(store)) == ([], {})
    await one.calls.whole("/remove_worker", {"url": workers[0].url})
    assert await listed(same_flags.calls) == []
    assert await listed((await replica(**flags)).calls) == [workers[0].url]


async def test_a_worker_that_discovery_removes_leaves_the_store(replica, store, workers):
    one = await replica()
    registry = one.calls.router.registry
    await one.calls.whole("/workers", {"url": workers[0].url})
    registry.remove(registry.find(workers[0].url))
    await until(lambda: "removed" in stored(store).get(workers[0].url, {}))


async def test_a_workers_key_reaches_the_replicas_but_not_the_store(replica, store, tiny_model):
    async with simulator(tiny_model, api_key="worker-secret") as worker:
        one, other = await replica(), await replica()
        await one.calls.whole("/workers", {"url": worker.url, "api_key": "worker-secret"})
        late = await replica()
        for side in other, late:
            assert (await route(side.calls, [1]))["worker"] == worker.url
        await until(lambda: stored(store))
        assert stored(store)[worker.url]["has_api_key"]
        assert (store.client.keys(), "secret" in str(stored(store))) == ([KEY], False)

        for side in one, other, late:
            await side.stop()
        restarted = await replica()
        assert await listed(restarted.calls, "is_healthy") == [False]
        await restarted.calls.whole("/workers", {"url": worker.url, "api_key": "worker-secret"})
        assert (await route(restarted.calls, [1]))["worker"] == worker.url


@pytest.mark.parametrize("apart", ["namespace", "database"])
async def test_two_fleets_stay_apart_in_one_store(replica, store, workers, apart):
    flags = {"state_namespace": "b"} if apart == "namespace" else {"state_url": store.url + "/1"}
    one, other = await replica(), await replica(**flags)
    await one.calls.whole("/workers", {"url": workers[0].url})
    await other.calls.whole("/workers", {"url": workers[1].url})
    assert [await listed(side.calls) for side in (one, other)] == [[w.url] for w in workers]


async def test_the_documented_format_is_read_and_written(replica, store, workers):
    """Every release must pass this as it stands."""
    documented = example("scaling.md", "stamp")
    url, gone = workers[0].url, "grpc://127.0.0.1:1"
    entry = {
        "stamp": 1767225600000000,
        "url": url,
        "worker_type": "prefill",
        "bootstrap_port": 8998,
    }
    assert json.loads(documented) == entry | {"url": "grpc://10.0.0.7:31000"}
    store.client.hset(KEY, url, json.dumps(entry | {"from_a_later_release": 1}))
    store.client.hset(KEY, gone, '{"stamp": 1, "removed": true}')
    store.client.hset(KEY, "damaged", "{")
    side = await replica()
    [found] = (await side.calls.get("/workers")).json["workers"]
    assert (found["url"], found["worker_type"], found["bootstrap_port"]) == (url, "prefill", 8998)
    assert gone not in store.client.hkeys(KEY)

    store.client.delete(KEY)
    await side.calls.whole("/workers", {"url": workers[1].url + "/"})
    await side.calls.whole("/remove_worker", {"url": url})
    await side.stop()
    written = stored(store)
    assert all(value.pop("stamp") > entry["stamp"] for value in written.values())
    assert written == {url: {"removed": True}, workers[1].url: {"url": workers[1].url + "/"}}


async def test_the_messages_of_the_first_release_are_understood(replica, store, workers):
    """Releases meet during an upgrade, so every one must pass this as it stands."""
    side = await replica()
    for worker in workers:
        await side.calls.whole("/workers", {"url": worker.url})

    def tell(kind, **body):
        envelope = {"sender": "old/only/", "to": "", "kind": kind, "body": body}
        store.client.publish(CHANNEL, msgpack.encode(envelope))

    target, first_block = f"{workers[1].url}#0", 11036867998378408400
    store.client.publish(CHANNEL, "noise")
    tell("FromALaterRelease")
    events = [
        ["charged", target, 0, 1],
        ["cached", target, [first_block]],
        ["discharged", 0, False],
    ]
    tell("News", events=events, loads={target: [1, 64]}, from_a_later_release=1)
    await loads_are(side.calls, 1)
    chosen = await route(side.calls, list(range(20, 90)))
    assert (chosen["worker"], chosen["cached_tokens"]) == (workers[1].url, 64)

    request = await begin(side.waits, workers, rid="wanted")
    tell("Question", number=0, name="abort", arguments=["wanted"])
    assert await one_router.was_aborted(request)
    tell("Gone", peer="old/only/")
    await loads_are(side.calls, 0)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:secret@127.0.0.1:{port}",
        "redis://:{port}/secret@127.0.0.1:{port}",
        "redis://:secret#1@127.0.0.1:{port}",
        "http://:secret@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?secret=1",
        "redis://127.0.0.1:{port}",
        "secret@127.0.0.1:{port}",
    ],
)
async def test_a_wrong_url_or_password_is_refused_and_not_quoted(replica, store, url):
    with pytest.raises(ConfigError, match="--state-url") as refusal:
        await replica(state_url=url.format(port=store.port))
    assert "secret" not in str(refusal.value)
