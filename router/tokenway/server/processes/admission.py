"""Makes the admission limits hold for all of a router's processes together."""

import fcntl
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

from tokenway_pipeline.base.settings import AdmissionSettings
from tokenway_pipeline.traffic.admission import take_from_bucket

# While requests are queued, since another process does not say when it frees a place.
_POLL_SECONDS = 0.002


class SharedCounts:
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

    def clear(self, slot: int) -> None:
        self.active[slot], self.queued[slot], self.waiting_since[slot] = 0, 0, math.inf


@contextmanager
def new_shared_counts(processes: int) -> Iterator[SharedCounts]:
    # A container's file system may be read-only.
    has_memory_files = hasattr(os, "memfd_create")
    with open(os.memfd_create("admission"), "r+b") if has_memory_files else TemporaryFile() as file:
        counts = SharedCounts(file.fileno(), processes)
        for slot in range(processes):
            counts.clear(slot)
        yield counts


class SharedCounter:
    """One process's `AdmissionCounter`."""

    def __init__(self, settings: AdmissionSettings, counts: SharedCounts, slot: int) -> None:
        self._settings = settings
        self._counts = counts
        self._slot = slot

    def take_place(self, waiting_since: float) -> bool:
        """A place is left for each process whose queue has waited longer, so that none starves."""
        counts, rate = self._counts, self._settings.per_second
        with counts:
            counts.waiting_since[self._slot] = waiting_since
            ahead = sum(other < waiting_since for other in counts.waiting_since)
            if sum(counts.active) + ahead >= self._settings.max_concurrent:
                return False
            if rate and not take_from_bucket(counts.bucket, rate, ahead):
                return False
            counts.active[self._slot] += 1
        return True

    def free_place(self) -> None:
        self._counts.active[self._slot] -= 1

    def take_place_in_queue(self, queued: int) -> bool:
        counts = self._counts
        with counts:
            counts.queued[self._slot] = queued
            has_room = sum(counts.queued) < self._settings.queue_size
            counts.queued[self._slot] += has_room
        return has_room

    def queue_changed(self, queued: int, waiting_since: float) -> None:
        self._counts.queued[self._slot] = queued
        self._counts.waiting_since[self._slot] = waiting_since

    def seconds_until_retry(self) -> float:
        return _POLL_SECONDS
