import asyncio
from collections import Counter

from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.traffic.queue import Claim, FairQueue
from tokenway_replay.simulated import new_ticket

HIGH, LOW = Tenant("high", "high"), Tenant("low", "low")
ONE, OTHER, HEAVY = Tenant("one"), Tenant("other"), Tenant("heavy", weight=3)


def fill(queue, tenant, count, tokens=100):
    return [queue.add(tenant.name, Claim(tenant, tokens), 0.0) for _ in range(count)]


def serve(queue, count):
    served = []
    for _ in range(count):
        queue.serve(turn := queue.first())
        served.append(turn.waiter)
    return served


def test_priority_goes_before_a_requests_own_and_that_before_its_time():
    queue = FairQueue()
    queue.add("low", Claim(LOW, rank=-9), 0.0)
    queue.add("later", Claim(ONE), 2.0)
    queue.remove(queue.add("gone", Claim(ONE), 1.0))
    queue.add("sooner", Claim(ONE), 1.0)
    queue.add("ranked", Claim(ONE, rank=-1), 3.0)
    queue.add("high", Claim(HIGH, rank=9), 4.0)
    assert serve(queue, 5) == ["high", "ranked", "sooner", "later", "low"]


def test_tenants_share_tokens_by_weight():
    queue = FairQueue()
    fill(queue, ONE, 200), fill(queue, OTHER, 200, tokens=1000), fill(queue, HEAVY, 200)
    assert Counter(serve(queue, 82)) == {"one": 20, "other": 2, "heavy": 60}


def test_a_tenant_saves_nothing_up_while_it_is_away():
    queue = FairQueue()
    fill(queue, ONE, 200), fill(queue, OTHER, 1)
    serve(queue, 100)
    fill(queue, OTHER, 50)
    assert Counter(serve(queue, 20)) == {"one": 10, "other": 10}


def test_an_estimate_that_was_too_low_is_paid_for_later():
    queue = FairQueue()
    first, *_ = fill(queue, ONE, 50)
    fill(queue, OTHER, 50)
    serve(queue, 2)
    first.correct(1000)
    assert serve(queue, 11) == ["other"] * 10 + ["one"]


def test_a_lower_priority_gets_one_turn_in_twenty_and_fewer_if_its_requests_are_larger():
    for tokens, turns in (1, 20), (100, 20), (400, 5):
        queue = FairQueue()
        fill(queue, HIGH, 400), fill(queue, LOW, 400, tokens)
        assert Counter(serve(queue, 400))["low"] == turns


def test_the_lowest_is_shed_down_to_a_twentieth_and_then_the_tenant_most_over_its_share():
    queue = FairQueue()
    fill(queue, HEAVY, 25), fill(queue, ONE, 20), fill(queue, LOW, 4), fill(queue, OTHER, 2)
    shed = []
    for _ in range(4):
        queue.remove(turn := queue.last())
        shed.append(turn.waiter)
    assert shed == ["low", "low", "one", "one"]


async def test_after_a_pause_requests_go_on_in_the_same_order():
    traffic, order = new_ticket().traffic, []

    async def wait(tenant):
        await traffic.until_resumed(Claim(tenant))
        order.append(tenant.name)

    traffic.pause()
    gone, *others = [asyncio.create_task(wait(t)) for t in (HIGH, LOW, ONE, ONE, OTHER, HIGH)]
    await asyncio.sleep(0)
    gone.cancel()
    traffic.resume()
    await asyncio.gather(*others)
    assert order == ["high", "one", "other", "one", "low"]
