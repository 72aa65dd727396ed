"""Makes the admission limits hold for all of a router's processes together."""

import fcntl
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

from tokenway_pipeline.admission import take_from_bucket
from tokenway_pipeline.settings import AdmissionSettings

# While requests are queued, since another process does not say when it frees a place.
_POLL_SECONDS = 0.002


class Board:
    """Numbers in a file that every process maps. The lock ends with a process that holds it."""

    def __init__(self, descriptor: int, processes: int) -> None:
        self.descriptor = descriptor
        size = 8 * (2 + 3 * processes)
        os.ftruncate(descriptor, size)
        numbers = memoryview(mmap.mmap(descriptor, size)).cast("d")
        self.bucket = numbers[:2]  # the rate limit's allowance, and when it was refilled
        # For each process. The last is when the head of its queue arrived.
        self.active, self.queued, self.waiting_since = numbers[2::3], numbers[3::3], numbers[4::3]

    def __enter__(self) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def clear(self, seat: int) -> None:
        self.active[seat], self.queued[seat], self.waiting_since[seat] = 0, 0, math.inf


@contextmanager
def new_board(processes: int) -> Iterator[Board]:
    # A container's file system may be read-only.
    has_memory_files = hasattr(os, "memfd_create")
    with open(os.memfd_create("board"), "r+b") if has_memory_files else TemporaryFile() as file:
        board = Board(file.fileno(), processes)
        for seat in range(processes):
            board.clear(seat)
        yield board


class SharedCounter:
    """One process's `AdmissionCounter`."""

    def __init__(self, settings: AdmissionSettings, board: Board, seat: int) -> None:
        self._settings = settings
        self._board = board
        self._seat = seat

    def take_place(self, waiting_since: float) -> bool:
        """A place is left for each process whose queue has waited longer, so that none starves."""
        board, rate = self._board, self._settings.per_second
        with board:
            board.waiting_since[self._seat] = waiting_since
            ahead = sum(other < waiting_since for other in board.waiting_since)
            if sum(board.active) + ahead >= self._settings.max_concurrent:
                return False
            if rate and not take_from_bucket(board.bucket, rate, ahead):
                return False
            board.active[self._seat] += 1
        return True

    def free_place(self) -> None:
        self._board.active[self._seat] -= 1

    def take_place_in_queue(self, queued: int) -> bool:
        board = self._board
        with board:
            board.queued[self._seat] = queued
            has_room = sum(board.queued) < self._settings.queue_size
            board.queued[self._seat] += has_room
        return has_room

    def queue_changed(self, queued: int, waiting_since: float) -> None:
        self._board.queued[self._seat] = queued
        self._board.waiting_since[self._seat] = waiting_since

    def seconds_until_retry(self) -> float:
        return _POLL_SECONDS
