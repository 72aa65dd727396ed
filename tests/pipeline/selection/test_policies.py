"""The policies and their flags, through a running router."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.support.routing import EXPLAIN, body, ids, join, legs, route, targets
from tests.support.simulators import simulator, until
from tokenway.config.options import ConfigError

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"
SLOW = {"decode_step_seconds": 0.05}


async def keep_running(cluster, prompts):
    """Starts long requests in turn. Gives a call that ends them and says where they ran."""
    tasks = []
    for prompt in prompts:
        tasks.append(asyncio.create_task(route(cluster, prompt, tokens=150)))
        await until(lambda: in_flight(cluster) == len(tasks))

    async def end():
        await cluster.whole("/abort_request", {"abort_all": True})
        return [pick["worker"] for pick in await asyncio.gather(*tasks)]

    return end


def in_flight(cluster):
    return sum(target.load for target in targets(cluster) if target.role != "prefill")


@pytest.mark.parametrize("policy", ["manual", "consistent_hashing"])
async def test_a_routing_key_stays_on_one_worker(start, tiny_model, policy):
    cluster = await start(count=2, policy=policy)

    async def homes():
        return [(await route(cluster, [30], key=f"episode {n}"))["worker"] for n in range(24)]

    before = await homes()
    assert len(set(before)) == 2
    assert await homes() == before
    async with simulator(tiny_model) as third:
        await join(cluster, third)
        moved_to = {new for old, new in zip(before, await homes(), strict=True) if new != old}
    assert moved_to == (set() if policy == "manual" else {third.url})


async def test_manual_remembers_keys_from_when_it_had_one_worker(start, tiny_model):
    cluster = await start(policy="manual", assignment_mode="min_group")
    await route(cluster, [30], key="old")
    async with simulator(tiny_model) as second:
        await join(cluster, second)
        picks = [(await route(cluster, [30], key=key))["worker"] for key in ("old", "new")]
    assert picks == [cluster.worker.url, second.url]


@pytest.mark.parametrize(("gap", "workers_used"), [(64, 1), (1, 2)])
async def test_cache_aware_leaves_the_match_when_the_load_is_uneven(start, gap, workers_used):
    cluster = await start(count=2, sim=SLOW, policy="cache_aware", balance_abs_threshold=gap)
    end = await keep_running(cluster, [ids(1)] * 3)
    assert len(set(await end())) == workers_used


@pytest.mark.parametrize(("threshold", "cached"), [(0.1, 64), (0.5, 0)])
async def test_cache_aware_ignores_a_short_match(start, threshold, cached):
    cluster = await start(count=2, policy="cache_aware", cache_threshold=threshold)
    await route(cluster, ids(1, 70))
    assert (await route(cluster, ids(1, 300)))["cached_tokens"] == cached


async def test_power_of_two_avoids_the_fullest_worker(start):
    cluster = await start(count=3, sim=SLOW, policy="power_of_two")
    end = await keep_running(cluster, [ids(1)])
    used = {(await route(cluster, [30]))["worker"] for _ in range(24)}
    assert used == {worker.url for worker in cluster.workers} - set(await end())


async def test_a_pair_has_prefill_chosen_by_cache_and_decode_by_kv_load(start):
    cluster = await start("pair", count=2, sim=SLOW)
    end = await keep_running(cluster, [ids(1), ids(2, 5), ids(3, 5)])
    prefill, decode = legs(await cluster.post("/generate", body(ids(1)), headers=EXPLAIN))
    assert prefill["cached_tokens"] == 256
    assert decode["requests"] == 2  # two short prompts, and not the one long one
    await end()
    await cluster.until_idle()
    assert [target.kv_tokens for target in targets(cluster)] == [0] * 4


async def test_each_half_of_a_pair_can_have_its_own_policy(start):
    cluster = await start("pair", count=2, prefill_policy="round_robin", decode_policy="manual")
    headers = EXPLAIN | {"X-SMG-Routing-Key": "k"}
    pairs = [legs(await cluster.post("/generate", body(ids(1)), headers=headers)) for _ in range(4)]
    assert [len({pair[half]["worker"] for pair in pairs}) for half in (0, 1)] == [2, 1]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_each_rank_is_a_target_and_its_room_names_it(start, layout, protocol):
    sim = {"protocol": protocol, "dp_size": 3}
    sims = [sim | {"load_balance_method": "follow_bootstrap_room"}, sim]
    cluster = await start(layout, sim=sims if layout == "pair" else sim, dp_aware=True)
    ranks = [(await route(cluster, ids(seed)))["dp_rank"] for seed in (0, 1, 2, 1, 1)]
    assert sorted(ranks[:3]) == [0, 1, 2]
    assert ranks[3:] == [ranks[1]] * 2
    first = cluster.workers[0]
    if protocol == "grpc":
        sent = [
            (r.data_parallel_rank, r.disaggregated_params.bootstrap_room) for r in first.requests
        ]
    else:
        sent = [
            (b["routed_dp_rank"], b.get("bootstrap_room")) for b in map(json.loads, first.bodies)
        ]
    assert [rank for rank, _ in sent] == ranks
    if layout == "pair":
        assert [room % 3 for _, room in sent] == ranks


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_load_reports_show_the_traffic_of_another_router(start, protocol):
    cluster = await start(count=2, sim=SLOW | {"protocol": protocol}, load_monitor_interval=0.02)
    other = await start(count=0)
    await join(other, cluster.workers[0])
    end = await keep_running(other, [[30]] * 3)
    await until(lambda: targets(cluster)[0].other_requests == 3)
    picks = {(await route(cluster, [31]))["worker"] for _ in range(3)}
    assert picks == {cluster.workers[1].url}
    await end()
    await until(lambda: targets(cluster)[0].other_requests == 0)


async def test_only_a_client_that_asks_is_told_the_worker(single):
    assert "X-Tokenway-Route" not in (await single.post("/generate", body([30]))).headers
    assert (await route(single, [30], stream=True))["worker"] == single.worker.url


@pytest.mark.parametrize("name", ["long_and_short:LongAndShort", "installed"])
async def test_the_example_policy_loads_and_routes(start, monkeypatch, tmp_path, name):
    package = tmp_path / "example-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: example\nVersion: 1.0\n")
    points = "[tokenway.policies]\ninstalled = long_and_short:LongAndShort\n"
    (package / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    cluster = await start(count=2, sim={"context_length": 4096}, policy=name)
    first, second = [
        target.url for target in next(iter(cluster.router.registry.pools.values())).workers
    ]
    picks = [await route(cluster, ids(n, n)) for n in (10, 20, 2500, 2600)]
    assert [pick["worker"] for pick in picks] == [second, second, first, first]


@pytest.mark.parametrize("name", ["fastest", "no_such_module:Policy", "collections:Counter"])
async def test_a_policy_that_cannot_be_used_is_refused_by_its_flag(start, name):
    with pytest.raises(ConfigError, match=f"--decode-policy: .*{name}"):
        await start(count=0, decode_policy=name)


async def test_flags_without_effect_are_named(start, caplog):
    await start(count=0, eviction_interval_secs=60, cache_threshold=0.9)
    assert "--eviction-interval-secs" in caplog.text
    assert "--cache-threshold" in caplog.text
    assert "--balance" not in caplog.text


@pytest.mark.parametrize(
    ("protocol", "stream", "learns"),
    [("grpc", True, True), ("grpc", False, True), ("http", True, True), ("http", False, False)],
)
async def test_first_tokens_show_the_prefill_speed(start, protocol, stream, learns):
    cluster = await start(count=2, sim={"protocol": protocol, "context_length": 4096})
    for seed in range(10):
        await route(cluster, ids(seed, 1100), tokens=3, stream=stream)
    [pool] = cluster.router.registry.pools.values()
    assert pool.prefill_speed.is_measured == learns


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_each_way_of_naming_an_episode_is_a_routing_key(start, protocol):
    sim = {"protocol": protocol}
    cluster = await start(
        count=3, sim=sim, policy="consistent_hashing", routing_key_headers=["X-Mine"]
    )

    async def home(headers, **fields):
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, **fields}
        answer = await cluster.post("/v1/chat/completions", chat, headers=EXPLAIN | headers)
        return legs(answer)[0]["worker"]

    names = ["x-mine", "X-SMG-Routing-Key", "X-Session-ID", "session-id"]
    for key in map(str, range(6)):
        expected = await home({"X-SMG-Routing-Key": key})
        assert await home({}, prompt_cache_key=key) == expected
        for rank, name in enumerate(names):
            outranked = dict.fromkeys(names[rank + 1 :], "other")
            assert await home({name: key, **outranked}, prompt_cache_key="other") == expected
