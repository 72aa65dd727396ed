"""Decides whether a job whose worker failed goes on, starts again, or ends with the error."""

import asyncio
import logging
import random
from time import perf_counter
from typing import Self

from tokenway_pipeline.errors import EngineTimeoutError, StallError, WorkerError
from tokenway_pipeline.fleet import Worker, can_serve
from tokenway_pipeline.preparation.prepared import Job, Relay
from tokenway_pipeline.processing.sink import Sink
from tokenway_pipeline.records import replace
from tokenway_pipeline.selection.filters import fits
from tokenway_pipeline.settings import RetrySettings

logger = logging.getLogger(__name__)

_BUDGET_SHARE = 0.2
_BUDGET_FLOOR = 3
# A job that ran this long before its worker died did not kill it, and starts its count anew.
_INNOCENT_AFTER_SECONDS = 60.0
_TIME_LIMITS = (StallError, EngineTimeoutError)


class Retries:
    """The fleet-wide budget. It binds only when no worker is left that is doing well, so it
    keeps a struggling fleet from being flooded, and never strands a dead worker's streams."""

    def __init__(self, settings: RetrySettings) -> None:
        self.settings = settings
        self.active = 0
        self.charged = 0

    def begin(self, job: Job) -> "Attempts":
        return Attempts(job, self)

    def has_room(self) -> bool:
        return self.charged < max(_BUDGET_FLOOR, _BUDGET_SHARE * self.active)


class Attempts:
    """One job's tries. `job` is what the next one has to do."""

    __slots__ = (
        "_began",
        "_charged",
        "_count",
        "_original",
        "_retries",
        "failed",
        "failed_at",
        "job",
        "waited",
    )

    def __init__(self, job: Job, retries: Retries) -> None:
        self.job = self._original = job
        self.failed: dict[Worker, int] = {}
        self.failed_at = 0.0
        self.waited = 0.0  # for a first token, in tries that the engine gave up on
        self._retries = retries
        self._count = 0
        self._charged = False
        self._began = perf_counter()

    def __enter__(self) -> Self:
        self._retries.active += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._retries.active -= 1
        self._retries.charged -= self._charged

    async def back_off(self) -> None:
        if self._count:
            settings = self._retries.settings
            pause = settings.initial_backoff * settings.multiplier ** min(self._count - 1, 64)
            jitter = 1 + random.uniform(-settings.jitter, settings.jitter)
            await asyncio.sleep(min(pause, settings.max_backoff) * jitter)
            self._began = perf_counter()

    def recover(self, error: WorkerError, sink: Sink) -> Sink | None:
        """The sink to go on with, or None to start afresh. Raises the error if neither is right."""
        for worker in self.job.pool.workers:
            if worker.url in error.worker_urls:  # With all its ranks.
                self.failed[worker] = self.failed.get(worker, 0) + 1
        rest = sink.remainder()
        if rest is not None and perf_counter() - self._began > _INNOCENT_AFTER_SECONDS:
            self._count = 0
        if isinstance(error, EngineTimeoutError):
            self.waited = error.waited
            # Our own limits bound a wait that the engine cut short, unless output was lost with it.
            self._count += rest is None and bool(sink.new_ids())
        else:
            self.failed_at, self.waited = perf_counter(), 0.0
            self._count += 1
        if not error.is_transient or self._count >= self._retries.settings.max_attempts:
            raise error
        if rest is not None and (sink.has_shown or self._has_sound_worker(rest)):
            self.job, kept = rest, sink
        # A stalled job has waited out a time limit, so it floods nobody.
        elif not sink.has_shown and (isinstance(error, _TIME_LIMITS) or self._within_budget()):
            self.job, kept = _for_another_try(self._original), None
        else:
            raise error
        sink.reply.observer.retried(resumed=kept is not None)
        message = "request %r moves on, after status %d"
        logger.info(message, self.job.id, error.status, extra=sink.reply.log_fields())
        return kept

    def _within_budget(self) -> bool:
        if self._charged or self._has_sound_worker(self._original):
            return True
        self._charged = self._retries.has_room()
        self._retries.charged += self._charged
        return self._charged

    def _has_sound_worker(self, job: Job) -> bool:
        return can_serve(
            worker
            for worker in job.pool.workers
            if worker.healthy and not worker.health.failures and worker not in self.failed
            if fits(job, worker)
        )


def _for_another_try(job: Job) -> Job:
    """The abort of the failed try must not hit this one, so the engine gets a new id."""
    if isinstance(job, Relay):
        return replace(job, id_is_unused=False)
    return job if job.relay is None else replace(job, relay=replace(job.relay, id_is_unused=False))
