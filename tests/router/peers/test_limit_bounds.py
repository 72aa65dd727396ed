"""The bounds of docs/limits.md, with the real limits and peers on a simulated clock and network."""

import asyncio
import functools
import random
from types import SimpleNamespace

import pytest

from tests.pipeline.selection.test_cost import in_simulated_time
from tokenway.peers import Peers
from tokenway.peers.bus import MessageBus
from tokenway.peers.tenant_limits import SharedLimits
from tokenway_pipeline.base.errors import LimitError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.traffic.limits import MOST_HELD_TOKENS, Limits
from tokenway_pipeline.traffic.usage import Demand, Usage


def now():
    return asyncio.get_running_loop().time()


class Wire:
    """Keeps its messages in order, and delays each by up to 20 ms."""

    def __init__(self, chance, deliver):
        self._chance, self._deliver, self._due = chance, deliver, 0.0
        self._longest = chance.choice([0.0002, 0.002, 0.02])

    def reaches(self, to):
        return True

    def send(self, data):
        self._due = max(self._due + 1e-7, now() + self._chance.uniform(0, self._longest))
        asyncio.get_running_loop().call_at(self._due, self._deliver, data)


class Routers:
    """Peers around a store, and what they have truly let in."""

    def __init__(self, seed=0, **limits):
        self.chance, self.tenant = random.Random(seed), Tenant("team", **limits)
        self.all, self.is_linked = [], True
        self.open = self.most_open = self.admitted_tokens = self.used_tokens = 0
        self._downs, self._tasks = {}, []

    async def start(self, count):
        for _ in range(count):
            await self._start_one()
        return self

    def stop(self):
        for task in self._tasks:
            task.cancel()

    async def _start_one(self):
        bus, limits = MessageBus(f"{len(self.all)}/"), Limits()

        def publish(data):
            for name, wire in self._downs.items():
                if name != bus.name and self.is_linked:
                    wire.send(data)

        bus.links.append(up := Wire(self.chance, publish))
        self._downs[bus.name] = Wire(self.chance, lambda data: bus.receive(data, up))
        shared = SharedLimits(Peers(bus, 0), limits, lambda: {"team": self.tenant})
        self._tasks += map(asyncio.create_task, [bus.send_heartbeats(), shared.hold_rounds()])
        if self.all:
            await bus.join()
        await shared.catch_up()
        self.all.append(limits)

    async def ask(self, limits, *, prompt=1, output=0, most=0, seconds=0.0, steps=1):
        job = SimpleNamespace(prompt_index=0, demand=lambda: Demand(prompt, 1, most))
        usage = Usage(jobs=[job])
        charge = await limits.admit(self.tenant, usage)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            await charge.take_tokens()
            usage.prompt_tokens = prompt
            self.admitted_tokens += prompt + output
            self.used_tokens += prompt
            for _ in range(steps):
                await asyncio.sleep(seconds / steps)
                usage.completion_tokens += output // steps
                self.used_tokens += output // steps
        finally:
            self.open -= 1
            charge.close()

    async def refusal(self, limits, **request):
        try:
            await self.ask(limits, **request)
        except LimitError as error:
            return error
        return None

    async def burst(self, count, request):
        """All at once or over a while, and on every peer or mostly on one."""
        chance = self.chance
        spread, weights = chance.choice([0, 0.01, 0.3]), [chance.random() ** 3 for _ in self.all]

        async def arrive():
            await asyncio.sleep(chance.uniform(0, spread))
            await self.refusal(*chance.choices(self.all, weights), **request())

        await asyncio.gather(*(arrive() for _ in range(count)))


@in_simulated_time
async def test_a_burst_fills_the_places_and_passes_them_by_less_than_the_peers():
    for seed in range(20):
        peers, limit = 1 + seed % 5, random.Random(seed).choice([1, 2, 5, 30])
        routers = await Routers(seed, max_concurrent_requests=limit).start(peers)
        await routers.burst(2 * limit + 8, lambda: {"seconds": 2})
        assert routers.most_open >= limit, seed
        ending = functools.partial(routers.chance.choice, [{"seconds": s} for s in (0, 0.05, 1)])
        await routers.burst(4 * limit + 8, ending)
        assert routers.most_open <= limit + peers - 1, seed
        routers.stop()


@in_simulated_time
async def test_a_burst_passes_the_tokens_by_at_most_one_request_for_each_peer():
    for seed in range(20):
        peers, size = 1 + seed % 5, random.Random(seed).choice([200, 2000])
        routers = await Routers(seed, tokens_per_minute=6000).start(peers)
        request = {"prompt": size // 2, "output": size // 2, "most": size // 2, "seconds": 2}
        began = now()
        await routers.burst(70, request.copy)
        paid_off = 100 * (now() - began - 2)
        assert 6000 <= routers.admitted_tokens <= 6000 + paid_off + peers * size, seed
        routers.stop()


@in_simulated_time
async def test_long_streams_with_no_max_tokens_keep_to_the_rate():
    routers = await Routers(tokens_per_minute=20_000).start(2)
    stream = {"output": 9000, "most": None, "seconds": 270, "steps": 90}
    asked = []
    for second in range(0, 600, 2):
        asked.append(asyncio.create_task(routers.refusal(routers.all[second % 4 // 2], **stream)))
        await asyncio.sleep(2)
        assert routers.used_tokens <= 20_000 * (1 + now() / 60) + 2 * MOST_HELD_TOKENS
    assert routers.used_tokens > 0.8 * 20_000 * 10


@pytest.mark.parametrize("peers", [1, 3])
@in_simulated_time
async def test_retry_after_is_the_first_second_at_which_a_request_gets_in(peers):
    routers = await Routers(tokens_per_minute=600).start(peers)
    first, last = routers.all[0], routers.all[-1]
    await routers.ask(first, prompt=1000, output=1005, most=1005)  # over three minutes' tokens
    await asyncio.sleep(0.1)
    seconds = (await routers.refusal(last)).retry_seconds
    assert seconds == 141
    await asyncio.sleep(seconds - 1)
    assert await routers.refusal(last)
    await asyncio.sleep(1)
    await routers.ask(last, prompt=5000)


@in_simulated_time
async def test_a_client_that_keeps_to_its_places_is_not_refused():
    routers = await Routers(max_concurrent_requests=3).start(3)

    async def one_after_another():
        for _ in range(30):
            await routers.ask(routers.chance.choice(routers.all), seconds=0.1)

    await asyncio.gather(*(one_after_another() for _ in range(3)))


@in_simulated_time
async def test_far_from_its_limits_no_request_waits_for_a_peer():
    routers = await Routers(max_concurrent_requests=200, tokens_per_minute=500_000).start(3)
    for _ in range(500):
        began = now()
        await routers.ask(routers.all[0], prompt=500, most=None)
        assert now() == began
        await asyncio.sleep(0.02)


@in_simulated_time
async def test_a_new_peer_takes_over_the_debt_and_counts_it_once():
    routers = await Routers(tokens_per_minute=600).start(2)
    for limits in routers.all:
        await routers.ask(limits, prompt=250)
    began = now()
    await routers.start(1)
    await asyncio.sleep(2)
    for limits in routers.all:
        assert limits.accounts["team"].debt == pytest.approx(500 - 10 * (now() - began), abs=2)


@in_simulated_time
async def test_peers_that_are_cut_off_go_on_alone_and_then_keep_the_larger_debt():
    routers = await Routers(max_concurrent_requests=1, tokens_per_minute=600).start(2)
    one, other = routers.all
    running = asyncio.create_task(routers.ask(one, prompt=550, seconds=20))
    await asyncio.sleep(1)
    routers.is_linked, began = False, now()
    assert (await routers.refusal(other)).limit == "max_concurrent_requests"
    assert now() - began < 1.6
    await asyncio.sleep(7)
    await routers.ask(other, prompt=1000)
    routers.is_linked = True
    await running
    assert one.accounts["team"].debt == pytest.approx(other.accounts["team"].debt, abs=2)
    assert (await routers.refusal(one)).limit == "tokens_per_minute"
