"""Data-parallel ranks, however SGLang's settings spell them."""

import json

import pytest

from tests.support.routing import body, ids, targets
from tokenway_worker.core import description

RANKS, TOKENS_OF_A_RANK = 3, 4096
SIM = {"dp_size": RANKS, "max_total_tokens": TOKENS_OF_A_RANK}
DP_ATTENTION = {"dp_size": 1, "attn_dp_size": RANKS, "enable_dp_attention": True}
SPELLINGS = {
    "replicas": {"dp_size": RANKS, "attn_dp_size": 1},
    "attention": DP_ATTENTION,
    "attention before attn_dp_size": {"dp_size": RANKS, "enable_dp_attention": True},
}


@pytest.fixture
def report(monkeypatch):
    """Makes the simulators report these settings."""

    def report(settings):
        own = description.server_args
        monkeypatch.setattr(description, "server_args", lambda worker: own(worker) | settings)

    return report


async def ranks_sent(cluster):
    for seed in range(RANKS):
        await cluster.whole("/generate", body(ids(seed)))
    [worker] = cluster.workers
    over_http = [json.loads(sent).get("routed_dp_rank") for sent in worker.bodies]
    return over_http + [request.data_parallel_rank for request in worker.requests]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_each_rank_gets_requests_and_has_a_cache(start, report, protocol, spelling):
    report(SPELLINGS[spelling])
    cluster = await start(sim=SIM | {"protocol": protocol}, dp_aware=True)
    assert sorted(await ranks_sent(cluster)) == [0, 1, 2]
    assert [target.cache.capacity for target in targets(cluster)] == [TOKENS_OF_A_RANK] * RANKS


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_a_worker_taken_whole_has_the_caches_of_all_its_ranks(start, report, protocol):
    report(DP_ATTENTION)
    cluster = await start(sim=SIM | {"protocol": protocol})
    assert [target.cache.capacity for target in targets(cluster)] == [TOKENS_OF_A_RANK * RANKS]


async def test_a_port_of_the_rust_server_is_one_rank(start, report):
    report(DP_ATTENTION | {"frontend": "rust"})
    cluster = await start(sim=SIM | {"protocol": "http"}, dp_aware=True)
    assert await ranks_sent(cluster) == [None] * RANKS
    assert [target.cache.capacity for target in targets(cluster)] == [TOKENS_OF_A_RANK]
