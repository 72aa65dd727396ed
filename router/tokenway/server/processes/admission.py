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
        size = 8 * (common + 5 * processes)
        os.ftruncate(descriptor, size)
        numbers = memoryview(mmap.mmap(descriptor, size)).cast("d")
        self.bucket = numbers[:2]  # the rate limit's allowance, and when it was refilled
        self.admitted = numbers[2:common]  # from the queues, by level
        # For each process. The last three are about the first and the last of its queue.
        self.active, self.queued, self.first_level, self.first_since, self.last_level = (
            numbers[common + column :: 5] for column in range(5)
        )

    def __enter__(self) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def clear(self, slot: int) -> None:
        self.active[slot] = 0
        self.clear_queue(slot)

    def clear_queue(self, slot: int) -> None:
        self.queued[slot], self.last_level[slot] = 0, -1
        self.first_level[slot] = self.first_since[slot] = math.inf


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
            own = counts.first_level[slot], counts.first_since[slot]
            ahead = sum(map(own.__gt__, zip(counts.first_level, counts.first_since, strict=True)))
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
        """One that higher priorities have passed for long enough, in any process, comes first."""
        counts, first = self._counts, queue.first()
        before = self._admitted_before = self._admitted_before or list(counts.admitted)
        passed_by = sum(counts.admitted[: first.level]) - sum(before[: first.level])
        is_owed = queue.is_owed(first) or passed_by >= OWED_ONE_IN - 1
        counts.first_level[self._slot] = -1 if is_owed else first.level
        counts.first_since[self._slot] = first.due
