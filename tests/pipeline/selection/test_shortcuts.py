"""Selection keeps lists and an index, and skips workers. It must choose as the plain rules do."""

import asyncio
import json
import random
from copy import copy

import pytest

from tests.pipeline.selection.test_cost import in_simulated_time
from tokenway import Policy
from tokenway_pipeline import fleet
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.fleet import Pool, Profile, Role, split_by_role
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.selection import NamedPolicy, Selector
from tokenway_pipeline.selection.cost import Cost
from tokenway_pipeline.selection.filters import candidates, fitting, likeliest
from tokenway_pipeline.selection.placement import Booking
from tokenway_pipeline.selection.query import Query
from tokenway_pipeline.selection.room import can_run
from tokenway_pipeline.selection.standing import RecentPriorities
from tokenway_replay.simulated import as_job, idle_pool, new_ticket

CACHE_TOKENS = 4000
INDEXED = 20


@pytest.fixture(autouse=True)
def index_small_pools(monkeypatch):
    monkeypatch.setattr(fleet, "_FEWEST_WORKERS_TO_INDEX", INDEXED)


def sample(pool, ids, **fields):
    """With only what selection reads."""
    unread = Sample.__struct_fields__[: -len(Sample.__struct_defaults__)]
    return Sample(**dict.fromkeys(unread) | {"pool": pool, "prompt_ids": ids, "needs": {}} | fields)


def plain_choice(query, workers):
    mean = sum(worker.requests for worker in workers) // len(workers)

    def cost(worker):
        [queued], [cached] = query.queued_tokens([worker]), query.cached_tokens([worker])
        uncached, load = query.prompt_tokens - cached, worker.requests
        if query.standing and query.standing.is_urgent(query.now):
            return queued + 2 * uncached + (0 if can_run(worker, query.prompt_tokens) else 1e9)
        return queued + 12 * uncached + 100 * load + 100 * max(0, load - mean) ** 2

    return min(workers, key=lambda worker: (cost(worker), worker.last_picked))


def disturb(chance, pool, others):
    """One of the things that befall a worker between two selections."""
    worker, other = chance.choice(pool.workers), chance.choice(pool.workers)
    match chance.randrange(8):
        case 0:
            worker.other_requests = chance.randrange(12)
        case 1:
            worker.health.set_probe_verdict(not worker.healthy)
        case 2:
            worker.cache.clear()
        case 3:  # An engine evicts a sequence from its end.
            worker.cache.remove([0, *list(worker.cache.blocks)[:3]])
        case 4:
            worker.cache.clear()
            worker.cache.adopt(dict(other.cache.blocks))
        case 5:
            pool.set_workers([w for w in pool.workers if w is not worker] + [others.pop(0)])
            others.append(worker)
        case 6:
            worker.load, worker.reserved = worker.load + 1, worker.reserved + 1
            worker.reserved_tokens[chance.randrange(3)] += chance.randrange(2000)


@pytest.mark.parametrize("levels", [[], [0, 1, 2]], ids=["alone", "tenants"])
@pytest.mark.parametrize("size", [3, 12, 2 * INDEXED])
@in_simulated_time
async def test_the_default_policy_chooses_as_if_it_scored_every_worker(size, levels):
    chance, clock, priorities = random.Random(size), asyncio.get_running_loop(), RecentPriorities()
    pool, others = idle_pool(size, CACHE_TOKENS, 3), idle_pool(3, CACHE_TOKENS).workers
    for worker in pool.workers + others:
        worker.relays = False
    prompts, running, hits = [[], [1] * 600], [], 0
    for turn in range(1, 500):
        disturb(chance, pool, others)
        await asyncio.sleep(chance.choice([0, 0, 0.01, 0.3]) / size)
        ids = chance.choice(prompts[:2] + prompts[-9:]) + [turn] * chance.choice([1, 70, 700])
        prompts.append(ids[:2000])
        query = Query(sample(pool, ids), clock.time())
        if levels:
            level = chance.choice(levels)
            query.standing = priorities.note(pool, level, len(ids), query.now, is_stream=True)
        healthy = [worker for worker in pool.workers if worker.healthy] or pool.workers
        likely = likeliest(candidates(query.job)[0], {})
        assert query.most_cached_tokens(likely) == max(query.cached_tokens(healthy))
        chosen = Cost().choose_among(query, likely)
        assert chosen is plain_choice(query, healthy), turn

        chosen.load, chosen.last_picked = chosen.load + 1, turn
        running.append(Booking(query, chosen, clock, lambda: None))
        hits += running[-1].cached > 600
        if len(running) > 2 * size:
            ended = running.pop(chance.randrange(len(running)))
            ended.worker.load -= 1
            ended.close()
    assert hits > 50
    assert (pool.block_index is not None) == (size > INDEXED)


def test_the_index_holds_just_what_the_caches_do():
    chance, pool = random.Random(0), idle_pool(INDEXED, 1000)
    others = idle_pool(INDEXED, 1000).workers  # They come from another pool's index.
    everyone = pool.workers + others
    for turn in range(1000):
        disturb(chance, pool, others)
        if turn == 900:
            pool.clear_caches()
        worker, other = chance.choice(everyone), chance.choice(everyone)
        worker.cache.add(chance.choices(range(200), k=9))
        other.cache.adopt(dict(list(worker.cache.blocks.items())[:4]))
    assert any(pool.block_index._shards)
    for key in range(200):
        holders = [worker for worker in pool.workers if key in worker.cache.blocks]
        assert fleet.Lineup(pool.workers).holding(key, pool.block_index) == holders
        assert len(pool.block_index.holders(key)) == len(holders)
    for worker in pool.workers:
        worker.cache.clear()
    assert not any(pool.block_index._shards)


def test_a_worker_that_moves_to_another_pool_stays_in_its_index():
    old, new = idle_pool(INDEXED, 1000), idle_pool(INDEXED, 1000)
    moved, *rest = old.workers
    moved.cache.add([7])
    new.set_workers([*new.workers, moved])
    old.set_workers(rest)
    assert (old.block_index.holders(7), new.block_index.holders(7)) == ((), (moved.cache,))


def any_profile(chance):
    return Profile(
        frozenset({Feature.SGLANG_HTTP, *chance.sample([Feature.SGLANG, Feature.CONSTRAINT], 1)}),
        weight_version=chance.choice(["1", "2"]),
        max_prompt_length=chance.choice([None, 2, 3]),
        embeds=chance.random() < 0.2,
        loras=chance.choice([None, {"a": "a"}, {"b": "b"}]),
        pairing=chance.choice("xy"),
        model_names=(chance.choice(["m", "n"]),),
        takes_samples=chance.random() < 0.5,
    )


def any_job(chance, pool):
    def sometimes(*values, otherwise=None):
        return chance.choice(values) if chance.random() < 0.3 else otherwise

    needs, lora = sometimes({"regex": Feature.CONSTRAINT}, otherwise={}), sometimes("a", "b")
    relay = as_job(json.dumps({"text": "a", "model": sometimes("m", "n")}).encode(), pool)
    rules = copy(relay.rules)
    rules.generates = chance.random() < 0.7
    embeds, loras = chance.random() < 0.3, (lora,) if lora else ()
    relay = replace(relay, rules=rules, embeds=embeds, needs=needs, loras=loras)
    fields = {"needs": needs, "lora": lora, "embeds": embeds, "weight_version": sometimes("1", "2")}
    fields |= {"relay": sometimes(relay), "over_http": chance.random() < 0.3}
    return sometimes(relay) or sample(pool, [1] * chance.randint(2, 4), **fields)


def test_jobs_share_a_list_of_candidates_only_if_they_fit_the_same_workers():
    chance, workers = random.Random(0), idle_pool(40, 1000).workers
    pool = Pool("pool", aliases=frozenset("mn"))
    for turn in range(3000):
        if turn % 500 == 0:
            for worker in workers:
                worker.role, worker.relays = chance.choice(list(Role)), chance.random() < 0.5
                worker.profile = any_profile(chance)
            pool.set_workers(workers)
        if turn % 200 == 0:
            for worker in workers:
                worker.health.set_probe_verdict(chance.random() < 0.6)
        pool.weight_version = chance.choice([None, None, "2"])
        job = any_job(chance, pool)
        entries, decodes = split_by_role(fitting(job, workers))
        alive = [worker for worker in decodes if worker.healthy]
        assert candidates(job) == (split_by_role(entries + alive)[0] or entries, decodes), turn


def test_clients_cannot_fill_the_memory_with_adapters_names():
    pool = idle_pool(2, 1000)
    candidates(sample(pool, [1], lora="a" * 10_000))
    assert not pool.candidates
    for number in range(1000):
        candidates(sample(pool, [1], lora=str(number)))
    assert len(pool.candidates) <= 256


@in_simulated_time
async def test_a_policy_that_changes_its_list_of_workers_loses_none():
    class Careless(Policy):
        def score(self, query, workers):
            workers.pop()
            return [0] * len(workers)

    policies = dict.fromkeys(Role, NamedPolicy("careless", Careless()))
    selector = Selector(policies, asyncio.get_running_loop())
    job = as_job(b'{"text": "a"}', idle_pool(3, 1000))
    placements = [await selector.select(job, new_ticket(), {}) for _ in range(3)]
    assert [placement.picks[0].candidates for placement in placements] == [3, 3, 3]
