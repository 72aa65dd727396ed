"""Makes the admission limits hold for all of a router's processes together."""

import fcntl
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

from tokenway_pipeline.base.settings import AdmissionSettings
from tokenway_pipeline.traffic.admission import Queue, take_from_bucket
from tokenway_pipeline.traffic.queue import LEVELS, OWED_ONE_IN

# While requests are queued, since another process does not say when it frees a place.
_POLL_SECONDS = 0.002


class SharedCounts:
    """Numbers in a file that every process maps. The lock ends with a process that holds it."""

    def __init__(self, descriptor: int, processes: int) -> None:
        self.descriptor = descriptor
        common = 2 + len(LEVELS)
        size = 8 * (common + 6 * processes)
        os.ftruncate(descriptor, size)
        numbers = memoryview(mmap.mmap(descriptor, size)).cast("d")
        self.bucket = numbers[:2]  # the rate limit's allowance, and when it was refilled
        self.admitted = numbers[2:common]  # from the queues, by level
        columns = [numbers[common + column :: 6] for column in range(6)]  # a row for each process
        self.active, self.queued, self.last_level = columns[:3]
        # Of its queue's first. It is owed a place when the higher levels' `admitted` reach that.
        self.first_level, self.first_since, self.first_owed_at = columns[3:]

    def __enter__(self) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def clear(self, slot: int) -> None:
        self.active[slot] = 0
        self.clear_queue(slot)

    def clear_queue(self, slot: int) -> None:
        self.queued[slot], self.last_level[slot] = 0, -1
        self.first_level[slot] = len(LEVELS)
        self.first_since[slot] = self.first_owed_at[slot] = math.inf

    def urgency(self, slot: int) -> tuple[int, float]:
        """Of that process's first. The lowest gets the next place."""
        level = int(self.first_level[slot])
        is_owed = sum(self.admitted[:level]) >= self.first_owed_at[slot]
        return -1 if is_owed else level, self.first_since[slot]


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
        # `counts.admitted`, as it stood when this queue began or last moved.
        self._admitted_before: list[float] | None = None

    def take_place(self, queue: Queue) -> bool:
        """A place is left for each process whose queue's first is more urgent."""
        counts, rate, slot = self._counts, self._settings.per_second, self._slot
        with counts:
            if queue.count:
                self._publish_first(queue)
            ahead = 0
            if any(counts.queued):
                own = counts.urgency(slot)
                ahead = sum(counts.urgency(other) < own for other in range(len(counts.queued)))
            if sum(counts.active) + ahead >= self._settings.max_concurrent:
                return False
            if rate and not take_from_bucket(counts.bucket, rate, ahead):
                return False
            counts.active[slot] += 1
            if queue.count:
                counts.admitted[queue.first().level] += 1
                self._admitted_before = None
        return True

    def free_place(self) -> None:
        self._counts.active[self._slot] -= 1

    def must_shed(self, queue: Queue) -> bool:
        """Where another process has a lower priority waiting, that one sheds at its next poll."""
        counts, slot = self._counts, self._slot
        with counts:
            if not queue.count:
                counts.clear_queue(slot)
                self._admitted_before = None
                return False
            counts.queued[slot] = queue.count
            counts.last_level[slot] = level = queue.last().level
            excess = sum(counts.queued) - self._settings.queue_size
            pairs = zip(counts.queued, counts.last_level, strict=True)
            sheds = excess > sum(queued for queued, last in pairs if last > level)
            counts.queued[slot] -= sheds
        return sheds

    def seconds_until_retry(self) -> float:
        return _POLL_SECONDS

    def _publish_first(self, queue: Queue) -> None:
        counts, first, slot = self._counts, queue.first(), self._slot
        before = self._admitted_before = self._admitted_before or list(counts.admitted)
        owed_at = 0 if queue.is_owed(first) else sum(before[: first.level]) + OWED_ONE_IN - 1
        counts.first_level[slot], counts.first_since[slot] = first.level, first.due
        counts.first_owed_at[slot] = owed_at
