"""The prefix index, through a running router."""

import asyncio

import pytest

from tests.support.clusters import CHAT
from tests.support.routing import EXPLAIN, body, ids, join, legs, route, targets
from tests.support.simulators import Fault, simulator, until

ROOMY = {"context_length": 16384}
HTTP = ROOMY | {"protocol": "http"}
EVENTS = ROOMY | {"kv_events": True}


@pytest.mark.parametrize("policy", ["cost", "cache_aware"])
@pytest.mark.parametrize("sim", [ROOMY, HTTP], ids=["grpc", "http"])
async def test_each_conversation_returns_to_its_own_worker(start, sim, policy):
    cluster = await start(count=3, sim=sim, policy=policy)
    homes = [(await route(cluster, ids(seed)))["worker"] for seed in range(3)]
    assert len(set(homes)) == 3
    for seed in 2, 2, 0, 1:
        again = await route(cluster, ids(seed) + ids(9, 30))
        assert (again["worker"], again["policy"]) == (homes[seed], policy)
        assert again["cached_tokens"] >= 256


async def test_an_http_worker_is_matched_on_its_messages(start):
    cluster = await start(count=2, sim=HTTP)
    turns = [{"role": "user", "content": "tell me more " * 60}]

    async def chat():
        request = {"model": "any", "messages": turns, "max_tokens": 1}
        return legs(await cluster.post(CHAT, request, headers=EXPLAIN))[0]

    first = await chat()
    turns += [{"role": "assistant", "content": "no"}, {"role": "user", "content": "please"}]
    second = await chat()
    assert (first["cached_tokens"], second["cached_tokens"]) == (0, 192)
    assert second["worker"] == first["worker"]


@pytest.mark.parametrize("field", ["lora_path", "cache_salt", "extra_key"])
async def test_adapters_and_salts_keep_their_prefixes_apart(start, field):
    cluster = await start(count=2, sim=HTTP | {"lora_paths": ["a", "b"]})
    asked = [{}, {field: "a"}, {field: "b"}, {field: "a"}]
    cached = [(await route(cluster, ids(1), **fields))["cached_tokens"] for fields in asked]
    assert cached == [0, 0, 0, 256]


async def test_generated_tokens_count_as_cached(start):
    cluster = await start(count=2, sim=ROOMY)
    reply = await cluster.whole("/generate", body(ids(1, 10), tokens=200))
    assert (await route(cluster, ids(1, 10) + reply["output_ids"]))["cached_tokens"] == 192


@pytest.mark.parametrize(
    "options",
    [
        {"sim": {"max_total_tokens": 512}},
        {"sim": HTTP | {"max_total_tokens": 512}},
        {"max_tree_size": 512},
    ],
    ids=["grpc", "http", "flag"],
)
async def test_the_index_is_no_larger_than_the_cache(start, options):
    cluster = await start(count=2, **options)
    for seed in range(8):
        await route(cluster, ids(seed))
    assert (await route(cluster, ids(7)))["cached_tokens"] == 256
    assert (await route(cluster, ids(0)))["cached_tokens"] == 0


@pytest.mark.parametrize("change", ["flush", "weights", "restart"])
async def test_a_cache_that_is_gone_is_forgotten(start, tiny_model, change):
    cluster = await start(count=2, health_check_interval_secs=0.05)
    home = (await route(cluster, ids(1)))["worker"]
    [(worker, target)] = [
        p for p in zip(cluster.workers, targets(cluster), strict=True) if p[0].url == home
    ]
    assert target.cache.tokens == 256
    if change == "flush":
        await cluster.whole("/flush_cache", {})
    elif change == "weights":
        worker.set_weight_version("2")
        await until(lambda: target.profile.weight_version == "2")
    else:
        await worker.stop()
        await until(lambda: not target.healthy)
        async with simulator(tiny_model, port=worker.port):
            await until(lambda: target.healthy)
    assert target.cache.tokens == 0


async def test_a_second_worker_relieves_one_that_was_alone(start, tiny_model):
    cluster = await start(sim={"decode_step_seconds": 0.05})
    assert "cached_tokens" not in await route(cluster, ids(1))
    running = asyncio.create_task(route(cluster, ids(2, 10), tokens=200))
    await cluster.worker.until_running()
    async with simulator(tiny_model) as second:
        await join(cluster, second)
        picks = [await route(cluster, ids(3)) for _ in range(2)]
    assert [(p["worker"], p["cached_tokens"]) for p in picks] == [
        (second.url, 0),
        (second.url, 256),
    ]
    await cluster.whole("/abort_request", {"abort_all": True})
    await running


@pytest.fixture
async def watched(start):
    """A router, and a second one that sends the first worker traffic of which it is not told."""

    async def start_both(**sim):
        cluster = await start(count=2, sim=EVENTS | sim)
        await until(lambda: all(worker.kv_subscribers for worker in cluster.workers))
        other = await start(count=0)
        await join(other, cluster.workers[0])
        return cluster, other, targets(cluster)[0].cache

    return start_both


@pytest.mark.parametrize("page_size", [1, 48, 512])
async def test_kv_events_show_what_others_have_cached(watched, page_size):
    cluster, other, cache = await watched(page_size=page_size)
    await route(other, ids(1, 700))
    await route(other, ids(1, 1600))
    await until(lambda: cache.tokens == 1536)
    pick = await route(cluster, ids(1, 1700))
    assert (pick["worker"], pick["cached_tokens"]) == (cluster.workers[0].url, 1536)


async def test_kv_events_show_evictions(watched):
    cluster, other, cache = await watched(max_total_tokens=320)
    await route(other, ids(1))
    await until(lambda: cache.tokens == 256)
    # Too short for blocks of their own, so only the engine's word can evict.
    for seed in range(2, 10):
        await route(other, ids(seed, 50))
    await until(lambda: cache.tokens == 0)
    assert (await route(cluster, ids(1)))["cached_tokens"] == 0


@pytest.mark.parametrize("loss", ["gap", "broken stream"])
async def test_lost_kv_events_clear_the_index_and_it_fills_again(watched, loss):
    cluster, other, cache = await watched()
    worker = cluster.workers[0]
    await route(other, ids(1))
    await until(lambda: cache.tokens == 256)
    if loss == "gap":
        worker.settings.faults = [Fault("drop_kv_batch")]
        await route(other, ids(2))
        worker.settings.faults = []
    else:
        worker.break_kv_streams()
        await until(lambda: worker.kv_subscribers)
    await route(other, ids(3, 130))
    await until(lambda: cache.tokens == 128)
    assert (await route(cluster, ids(3, 130)))["cached_tokens"] == 128
    assert (await route(cluster, ids(1)))["cached_tokens"] == 0
