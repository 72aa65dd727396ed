"""Data-parallel ranks, and the events of their caches."""

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.simulators import Fault
from tests.worker.client import PROMPT, request, room


async def cached(client, prompt=PROMPT, **fields):
    return (await client.generate(prompt, max_new_tokens=1, **fields)).complete.cached_tokens


async def subscribe(client, **fields):
    call = client.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest(**fields))
    await call.initial_metadata()
    return call


async def test_ranks_take_turns_and_have_their_own_caches(start):
    _, client = await start(dp_size=3, page_size=2)
    assert await cached(client, data_parallel_rank=1) == 0
    assert [await cached(client) for _ in range(4)] == [0, 4, 0, 4]
    args = (await client.GetServerInfo(pb.GetServerInfoRequest())).server_args
    assert (args["dp_size"], args["page_size"], args["load_balance_method"]) == (
        3,
        2,
        "round_robin",
    )


async def test_ranks_have_their_own_queues_and_loads(start):
    worker, client = await start(dp_size=2, prefill_tokens_per_second=100)
    calls = [client.Generate(request([n] * 4000, data_parallel_rank=0)) for n in (5, 6)]
    await worker.until_running(len(calls))
    await cached(client, [7], data_parallel_rank=1)
    loads = (await client.GetLoads(pb.GetLoadsRequest())).loads
    assert [(load.dp_rank, load.num_waiting_uncached_tokens) for load in loads] == [
        (0, 8000),
        (1, 0),
    ]
    assert (await client.GetLoads(pb.GetLoadsRequest(dp_rank=1))).loads[0].dp_rank == 1
    assert (
        await client.GetLoads(pb.GetLoadsRequest(dp_rank=2)).code()
        == grpc.StatusCode.INVALID_ARGUMENT
    )


async def test_a_room_must_belong_to_the_pinned_rank(start):
    worker, client = await start(
        dp_size=2, disaggregation_mode="prefill", load_balance_method="follow_bootstrap_room"
    )
    odd = {"disaggregated_params": room(worker.bootstrap_port, 7)}
    assert (await client.refusal(data_parallel_rank=0, **odd)).startswith("bootstrap_room:")
    call = client.Generate(request(**odd))
    await call.read()
    loads = (await client.GetLoads(pb.GetLoadsRequest())).loads
    assert [load.num_running_reqs for load in loads] == [0, 1]


async def test_events_tell_what_each_cache_gains_and_loses(start):
    _, client = await start(kv_events=True, dp_size=2, page_size=2, max_total_tokens=6)
    events = await subscribe(client)
    await client.generate(simulator={"script": [7]}, data_parallel_rank=1)
    await cached(client, [8, 9], data_parallel_rank=1)
    await client.FlushCache(common_pb2.FlushCacheRequest())
    prompt, output, other, *cleared = batches = [await events.read() for _ in range(5)]
    numbers = [(batch.dp_rank, batch.sequence_number) for batch in batches]
    assert numbers == [(1, 0), (1, 1), (1, 2), (0, 0), (1, 3)]
    first, second = prompt.events[0].stored, output.events[0].stored
    assert [b.token_ids for b in (*first.blocks, *second.blocks)] == [[10, 20], [30, 40], [50, 7]]
    assert not first.HasField("parent_block_hash")
    assert second.parent_block_hash == first.blocks[-1].block_hash
    assert other.events[1].removed.block_hashes == [second.blocks[0].block_hash]
    assert all(batch.events[0].HasField("cleared") for batch in cleared)


async def test_lost_events_show_as_a_gap_or_a_status(start):
    worker, client = await start(kv_events=True, page_size=2, faults=[Fault("drop_kv_batch")])
    events = await subscribe(client)
    await cached(client)
    worker.settings.faults = []
    await cached(client, [8, 9])
    assert (await events.read()).sequence_number == 1
    worker.break_kv_streams()
    assert await events.code() == grpc.StatusCode.DATA_LOSS
    resumed = await subscribe(client, start_sequence_number=2)
    assert await resumed.code() == grpc.StatusCode.OUT_OF_RANGE
