import asyncio
from unittest.mock import Mock

import pytest

from tokenway.server.processes.admission import SharedCounter, new_shared_counts
from tokenway_pipeline.base.errors import OverloadError
from tokenway_pipeline.base.settings import AdmissionSettings
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.traffic.admission import Admission
from tokenway_pipeline.traffic.queue import Claim

NOBODY = Mock()  # observes


@pytest.fixture
def counts():
    with new_shared_counts(2) as counts:
        yield counts


def two_processes(counts, most=100, queue_size=10, timeout=60, per_second=None):
    settings = AdmissionSettings(most, queue_size, timeout, per_second)
    return [Admission(settings, SharedCounter(settings, counts, slot)) for slot in range(2)]


async def test_the_rate_is_one_allowance(counts):
    one, other = two_processes(counts, per_second=0.0001)
    counts.bucket[0] = 1
    assert [one.try_enter(), other.try_enter(), one.try_enter()] == [True, False, False]


async def test_places_go_in_order_of_arrival_whichever_process_frees_them(counts):
    processes, order = two_processes(counts, most=1), []

    async def serve(number, slot):
        await processes[slot].wait_to_enter(NOBODY, Claim())
        order.append(number)
        processes[slot].leave()

    assert processes[0].try_enter()
    async with asyncio.TaskGroup() as group:
        for number, slot in enumerate([1, 0, 0, 1, 0, 1]):
            group.create_task(serve(number, slot))
            await asyncio.sleep(0)
        processes[0].leave()
    assert order == list(range(6))


async def test_a_wait_that_runs_out_and_a_dead_process_keep_no_place(counts):
    one, other = two_processes(counts, most=1, queue_size=1, timeout=0.01)
    assert one.try_enter()
    for slot in other, one:
        with pytest.raises(OverloadError, match="ran out"):
            await slot.wait_to_enter(NOBODY, Claim())
    counts.clear(0)
    assert other.try_enter()


async def join(admission, priority):
    claim = Claim(Tenant(priority, priority))
    task = asyncio.create_task(admission.wait_to_enter(NOBODY, claim))
    await asyncio.sleep(0)
    return task


async def test_a_higher_priority_goes_first_from_any_process_but_not_for_ever(counts):
    (one, other), order = two_processes(counts, most=1, queue_size=50), []

    def served(admission, priority):
        order.append(priority)
        admission.leave()

    assert one.try_enter()
    tasks = []
    for admission, priority in [(one, "low"), *[(other, "high")] * 25]:
        tasks.append(await join(admission, priority))
        tasks[-1].add_done_callback(lambda _, a=admission, p=priority: served(a, p))
    one.leave()
    await asyncio.gather(*tasks)
    assert order.index("low") == 19


async def test_a_full_queue_sheds_the_lowest_in_whichever_process(counts):
    one, other = two_processes(counts, most=1, queue_size=1)
    assert one.try_enter()
    low, high, second_high = [
        await join(*each) for each in [(one, "low"), (other, "high"), (other, "high")]
    ]
    for shed in low, second_high:
        with pytest.raises(OverloadError, match="full"):
            await shed
    one.leave()
    await high
