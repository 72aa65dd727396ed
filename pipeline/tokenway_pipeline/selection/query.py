"""A job, as a policy sees it."""

from array import array
from collections.abc import Sequence

from tokenway_pipeline.fleet import Lineup, Worker
from tokenway_pipeline.fleet.cache import Cursor, tokens_in
from tokenway_pipeline.preparation.prepared import Job, Relay, Sample
from tokenway_pipeline.selection.standing import Standing


class Query:
    """The prompt is read once, and only if something asks about it."""

    __slots__ = ("_blocks", "arrived", "job", "now", "standing")

    def __init__(self, job: Job, now: float) -> None:
        self.job = job
        self.arrived = self.now = now
        self.standing: Standing | None = None  # None while there are no tenants
        self._blocks: tuple[list[int], Cursor] | None = None

    @property
    def routing_key(self) -> str | None:
        return self.job.routing_key

    @property
    def prompt_tokens(self) -> int:
        """An estimate, where an HTTP worker is sent text."""
        return self.blocks()[1].tokens if isinstance(self.job, Relay) else len(self.job.prompt_ids)

    def cached_tokens(self, workers: Sequence[Worker]) -> list[int]:
        """How much of the prompt each worker holds, or will when its turn comes."""
        keys, _ = self.blocks()
        return [tokens_in(worker.cache.count_held(keys)) for worker in workers]

    def most_cached_tokens(self, workers: Lineup) -> int:
        """The highest of `cached_tokens`, without a search of every cache."""
        keys, held = self.blocks()[0], 0
        while workers and (held := workers[0].cache.count_held(keys)) < len(keys):
            workers = workers.holding(keys[held], self.job.pool.block_index)
        return tokens_in(held)

    def queued_tokens(self, workers: Sequence[Worker]) -> list[float]:
        """The prefill ahead of it on each worker. A slower worker's tokens count for more."""
        now, speed = self.now, self.job.pool.prefill_speed.tokens_per_second
        queued = [
            wait * speed if (wait := worker.backlog.busy_until - now) > 0 else 0.0
            for worker in workers
        ]
        if self.standing:
            return [
                sent + self.reserved_tokens(worker) if worker.reserved else sent
                for sent, worker in zip(queued, workers, strict=True)
            ]
        return queued

    def reserved_tokens(self, worker: Worker) -> int:
        """The prefill that waits in the router for this worker, and that it would not pass."""
        if not (worker.reserved and self.standing):
            return 0
        return sum(worker.reserved_tokens[level] for level in range(self.standing.level + 1))

    def blocks(self) -> tuple[list[int], Cursor]:
        """The keys of the prompt's blocks, and its end."""
        if self._blocks is None:
            job = self.job
            start, data = job.prefix() if isinstance(job, Relay) else _prefix(job)
            self._blocks = start.advance(data)
        return self._blocks


def _prefix(sample: Sample) -> tuple[Cursor, memoryview]:
    keys, ids = sample.cache_keys, sample.prompt_ids
    if sample.images or not isinstance(ids, array):
        ids = array("I", ids)
    for image in sample.images:  # All have the same placeholder, so a digest takes that place.
        ids[image.position] = image.digest
    salt = keys.cache_salt + keys.extra_key if keys else ""
    return Cursor.start(sample.lora or "", salt), memoryview(ids).cast("B")
