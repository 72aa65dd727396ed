import asyncio
from unittest.mock import Mock

import pytest

from tokenway.processes.admission import SharedCounter, new_board
from tokenway_pipeline.admission import Admission
from tokenway_pipeline.errors import OverloadError
from tokenway_pipeline.settings import AdmissionSettings

NOBODY = Mock()  # observes


@pytest.fixture
def board():
    with new_board(2) as board:
        yield board


def two_seats(board, most=100, queue_size=10, timeout=60, per_second=None):
    settings = AdmissionSettings(most, queue_size, timeout, per_second)
    return [Admission(settings, SharedCounter(settings, board, seat)) for seat in range(2)]


async def test_the_rate_is_one_allowance(board):
    one, other = two_seats(board, per_second=0.0001)
    board.bucket[0] = 1
    assert [one.try_enter(), other.try_enter(), one.try_enter()] == [True, False, False]


async def test_places_go_in_order_of_arrival_whichever_process_frees_them(board):
    seats, order = two_seats(board, most=1), []

    async def serve(number, seat):
        await seats[seat].wait_to_enter(NOBODY)
        order.append(number)
        seats[seat].leave()

    assert seats[0].try_enter()
    async with asyncio.TaskGroup() as group:
        for number, seat in enumerate([1, 0, 0, 1, 0, 1]):
            group.create_task(serve(number, seat))
            await asyncio.sleep(0)
        seats[0].leave()
    assert order == list(range(6))


async def test_a_wait_that_runs_out_and_a_dead_process_keep_no_place(board):
    one, other = two_seats(board, most=1, queue_size=1, timeout=0.01)
    assert one.try_enter()
    for seat in other, one:
        with pytest.raises(OverloadError, match="ran out"):
            await seat.wait_to_enter(NOBODY)
    board.clear(0)
    assert other.try_enter()
