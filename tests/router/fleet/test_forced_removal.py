import asyncio

import pytest

from tests.support.simulators import Fault, until

BODY = {"input_ids": [5], "sampling_params": {"max_new_tokens": 12}}


def path_of(cluster, worker):
    return f"/workers/{cluster.router.registry.find(worker.url).id}"


@pytest.mark.parametrize("removed_before", [False, True])
async def test_its_streams_go_on_elsewhere(start, layout, removed_before):
    cluster = await start(layout, count=2, policy="round_robin", disable_retries=True)
    expected = await cluster.whole("/generate", BODY)
    frozen = cluster.worker
    frozen.settings.faults, made = [Fault("hang", after_tokens=5)], frozen.tokens_generated
    streams = [asyncio.create_task(cluster.stream("/generate", BODY)) for _ in range(8)]
    await until(
        lambda: frozen.tokens_generated >= made + 16 and sum(s.done() for s in streams) == 4
    )
    path = path_of(cluster, frozen)
    if removed_before:
        assert "moved" not in (await cluster.call("DELETE", path + "?force=false")).json
    answer = (await cluster.call("DELETE", path + "?force=true")).json
    assert (answer["url"], answer["moved"]) == (frozen.url, 4)
    for events in await asyncio.gather(*streams):
        assert events[-1]["output_ids"] == expected["output_ids"]
    await cluster.until_idle()


async def test_a_relayed_request_starts_again(start):
    sims = [{"protocol": "http", "faults": [Fault("hang")]}, {"protocol": "http"}]
    cluster = await start(count=2, sim=sims, policy="round_robin")
    asking = asyncio.create_task(cluster.whole("/generate", BODY))
    await cluster.workers[0].until_running()
    await cluster.whole("/remove_worker?force=true", {"url": cluster.workers[0].url})
    assert len((await asking)["output_ids"]) == 12


async def test_the_last_workers_requests_end_and_mistakes_are_named(start):
    cluster = await start(sim={"faults": [Fault("hang")]})
    asking = asyncio.create_task(cluster.post("/generate", BODY))
    await cluster.worker.until_running()
    path = path_of(cluster, cluster.worker)
    assert (await cluster.call("DELETE", path + "?force=maybe")).error["param"] == "force"
    assert (await cluster.call("DELETE", "/workers/nobody?force=true")).status == 404
    await cluster.call("DELETE", path + "?force=true")
    assert (await asking).status == 503


async def test_a_worker_that_is_added_again_no_longer_shows_as_draining(start):
    cluster = await start(sim={"faults": [Fault("hang")]})
    asking = asyncio.create_task(cluster.post("/generate", BODY))
    await cluster.worker.until_running()
    path = path_of(cluster, cluster.worker)
    await cluster.call("DELETE", path)
    assert (await cluster.get(path)).json["is_draining"]
    await cluster.whole("/workers", {"url": cluster.worker.url})
    assert not (await cluster.get(path)).json["is_draining"]
    assert (await cluster.get("/workers")).json["draining"] == []
    asking.cancel()
