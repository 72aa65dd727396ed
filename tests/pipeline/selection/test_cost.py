"""The default policy's queue estimates and its holding, in simulated time."""

import asyncio
from collections import Counter
from functools import wraps

import pytest

from tokenway.config import RouterConfig
from tokenway.server.policies import make_selector
from tokenway_pipeline.selection.query import Query
from tokenway_replay.settings import ReplaySettings
from tokenway_replay.simulated import SimulatedLoop, as_job, idle_pool, new_ticket, replay_simulated
from tokenway_replay.trace import Record, request_body


def record(name, tokens, time=0, output=1):
    return Record(time, tokens, output, [name * 1000 + n for n in range(-(-tokens // 512))])


def in_simulated_time(test):
    @wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
            runner.run(test(*args, **kwargs))

    return run


class Fleet:
    """Two workers that show no first token unless the test says so."""

    def __init__(self):
        self.clock = asyncio.get_running_loop()
        self.pool = idle_pool(2, 10**6)
        self.selector = make_selector(RouterConfig(), self.clock)
        self.ticket = new_ticket()
        self.traffic = self.ticket.traffic
        self.placed = []

    async def place(self, name, tokens):
        job = as_job(request_body(record(name, tokens), 512), self.pool)
        placement = await self.selector.select(job, self.ticket, {})
        self.placed.append(name)
        return placement.__enter__()

    async def show_speed(self, tokens_per_second):
        for name in range(100, 116):
            placement = await self.place(name, 2000)
            await asyncio.sleep(2000 / tokens_per_second)
            placement.first_output(is_first_token=True)
            placement.__exit__()
        self.placed.clear()

    async def fill(self):
        """Each worker gets ten seconds of prefill."""
        await self.show_speed(10_000)
        placements = [await self.place(name, 100_000) for name in (98, 99)]
        self.placed.clear()
        return placements

    def queued(self):
        job = as_job(b'{"text": "a"}', self.pool)
        return sorted(Query(job, self.clock.time()).queued_tokens(self.pool.workers))


@pytest.mark.parametrize("speed", [1000, 200_000])
@in_simulated_time
async def test_a_charge_lapses_at_the_speed_that_first_tokens_have_shown(speed):
    fleet = Fleet()
    await fleet.show_speed(speed)
    await fleet.place(1, 8000)
    await asyncio.sleep(6000 / speed)
    assert fleet.queued() == pytest.approx([0, 2000])
    await asyncio.sleep(2001 / speed)
    assert fleet.queued() == [0, 0]


@in_simulated_time
async def test_a_first_token_or_an_exit_gives_the_charge_back():
    fleet = Fleet()
    first, second = await fleet.place(1, 8000), await fleet.place(2, 6000)
    first.first_output(is_first_token=True)
    assert fleet.queued()[0] == 0 < fleet.queued()[1]
    second.__exit__()
    assert fleet.queued() == pytest.approx([0, 0])


@in_simulated_time
async def test_held_requests_go_short_ones_first():
    fleet = Fleet()
    await fleet.fill()
    await asyncio.gather(fleet.place(1, 30_000), fleet.place(2, 20_000), fleet.place(3, 500))
    assert fleet.placed == [3, 2, 1]


@in_simulated_time
async def test_a_request_that_has_waited_is_no_longer_overtaken():
    fleet = Fleet()
    await fleet.fill()
    old = asyncio.create_task(fleet.place(1, 10_000))
    await asyncio.sleep(5)
    await asyncio.gather(old, fleet.place(2, 500))
    assert fleet.placed == [1, 2]


@pytest.mark.parametrize("relief", ["first token", "new worker"])
@in_simulated_time
async def test_no_request_is_held_beside_an_idle_worker(relief):
    fleet = Fleet()
    busy, _ = await fleet.fill()
    gone, held = [asyncio.create_task(fleet.place(name, 1000)) for name in (1, 2)]
    await asyncio.sleep(1)
    gone.cancel()
    assert fleet.placed == []
    if relief == "first token":
        busy.first_output(is_first_token=True)
    else:
        fleet.pool.set_workers(fleet.pool.workers + idle_pool(1, 10**6).workers)
    assert (await held).held_seconds < 1.11
    assert fleet.placed == [2]


@in_simulated_time
async def test_a_held_request_respects_a_pause():
    fleet = Fleet()
    await fleet.fill()
    held = asyncio.create_task(fleet.place(1, 1000))
    await asyncio.sleep(1)
    fleet.traffic.pause()
    await asyncio.sleep(60)
    assert fleet.placed == []
    fleet.traffic.resume()
    await held


@in_simulated_time
async def test_nothing_is_held_on_a_guessed_speed():
    fleet = Fleet()
    assert [(await fleet.place(name, 50_000)).held_seconds for name in range(4)] == [0] * 4


@in_simulated_time
async def test_a_stale_report_does_not_send_everything_to_one_worker():
    fleet = Fleet()
    fleet.pool.workers[0].other_requests = 4
    picks = Counter([(await fleet.place(name, 1)).workers[0].url for name in range(20)])
    assert picks == {"worker-0": 8, "worker-1": 12}


def test_groups_share_their_prefill_and_one_popular_prompt_spreads():
    settings = ReplaySettings(workers=4)
    groups = [record(group, 4100, output=200) for group in range(4) for _ in range(8)]
    together = replay_simulated(groups, "cost", settings)
    assert together.hit_rate == pytest.approx(7 / 8, abs=0.01)
    assert together.balance == 1
    assert replay_simulated([record(1, 4100, output=200)] * 200, "cost", settings).balance < 1.5
