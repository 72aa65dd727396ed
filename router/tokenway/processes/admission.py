"""Makes the admission limits hold for all of a router's processes together."""

import asyncio
import fcntl
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

from tokenway_pipeline.admission import Admission
from tokenway_pipeline.observing import Observer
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


class SharedAdmission(Admission):
    def __init__(self, settings: AdmissionSettings, board: Board, seat: int) -> None:
        super().__init__(settings)
        self._board = board
        self._seat = seat
        self._poll: asyncio.TimerHandle | None = None

    async def wait_to_enter(self, observer: Observer) -> None:
        try:
            await super().wait_to_enter(observer)
        finally:
            self._admit_queued()  # Takes it off the board, however its wait has ended.

    def leave(self) -> None:
        self._board.active[self._seat] = self._active - 1
        super().leave()

    def _take_place(self) -> bool:
        """A place is left for each process whose queue has waited longer, so that none starves."""
        board, since = self._board, next(iter(self._queue.values()), math.inf)
        with board:
            board.waiting_since[self._seat] = since
            ahead = sum(other < since for other in board.waiting_since)
            if sum(board.active) + ahead >= self._settings.max_concurrent:
                return False
            if rate := self._settings.per_second:
                self._allowance, self._refilled = board.bucket
                is_allowed = self._take_allowance(rate, ahead)
                board.bucket[0], board.bucket[1] = self._allowance, self._refilled
                if not is_allowed:
                    return False
            board.active[self._seat] = self._active = self._active + 1
        return True

    def _take_place_in_queue(self) -> bool:
        board = self._board
        with board:
            board.queued[self._seat] = len(self._queue)
            has_room = sum(board.queued) < self._settings.queue_size
            board.queued[self._seat] += has_room
        return has_room

    def _admit_queued(self) -> None:
        super()._admit_queued()
        self._board.queued[self._seat] = len(self._queue)
        self._board.waiting_since[self._seat] = next(iter(self._queue.values()), math.inf)
        if self._poll is not None:
            self._poll.cancel()
        if self._queue:
            self._poll = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._admit_queued)
