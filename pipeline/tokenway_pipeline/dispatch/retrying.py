"""The loop around a job's attempts.

After a failure or a retraction, it goes on from the tokens so far, starts again, or ends.
"""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Self

from tokenway_pipeline.base.errors import (
    EngineTimeoutError,
    NoWorkerError,
    RemovedError,
    StallError,
    WorkerError,
)
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.base.settings import RetrySettings, TimeLimits
from tokenway_pipeline.base.trace_context import TraceContext
from tokenway_pipeline.dispatch.attempt import RetractedError, took_too_long
from tokenway_pipeline.dispatch.confirming import is_confirmed, needs_confirming
from tokenway_pipeline.dispatch.legs import OfferedStopsError
from tokenway_pipeline.fleet import LiveFleet, Worker, can_serve
from tokenway_pipeline.ports.observer import Stopwatch
from tokenway_pipeline.preparation.prepared import Job, Relay
from tokenway_pipeline.processing import process
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.sink import Sink
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.selection.filters import Pair, awaits_weights, can_hold, fits
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.traffic import AbortedError, Ticket
from tokenway_pipeline.traffic.queue import Claim

logger = logging.getLogger(__name__)

_BUDGET_SHARE = 0.2
_BUDGET_FLOOR = 3
# A job that ran this long before its worker died did not kill it, and starts its count anew.
_INNOCENT_AFTER_SECONDS = 60.0
_WEIGHTS_POLL_SECONDS = 0.1
_FLOOD_NOBODY = (StallError, EngineTimeoutError, RemovedError)


class Retries:
    """The fleet-wide budget. It binds only when no worker is left that is doing well, so it
    keeps a struggling fleet from being flooded, and never strands a dead worker's streams."""

    def __init__(self, settings: RetrySettings, fleet: LiveFleet, limits: TimeLimits) -> None:
        self.settings = settings
        self.fleet = fleet
        self.limits = limits
        self.active = 0
        self.charged = 0

    def begin(self, job: Job, reply: Reply, ticket: Ticket) -> "RetryLoop":
        return RetryLoop(job, reply, ticket, self)

    def has_room(self) -> bool:
        return self.charged < max(_BUDGET_FLOOR, _BUDGET_SHARE * self.active)


class RetryLoop:
    """One job's attempts, with the waits before each and the laps of their stages."""

    __slots__ = (
        "_began",
        "_charged",
        "_count",
        "_failed",
        "_failed_at",
        "_failed_pairs",
        "_is_over",
        "_job",
        "_original",
        "_reply",
        "_retractions",
        "_retries",
        "_ticket",
        "_watch",
        "_workers",
        "is_first",
        "resumed_sink",
        "waited",
    )
    _watch: Stopwatch

    def __init__(self, job: Job, reply: Reply, ticket: Ticket, retries: Retries) -> None:
        self.is_first = True  # whether no attempt has been dispatched
        self.resumed_sink: Sink | None = None  # holds the output that the next attempt continues
        self.waited = 0.0  # for a first token, in attempts that the engine gave up on
        self._job = self._original = job  # what the next attempt has to do, and the whole
        self._reply = reply
        self._ticket = ticket
        self._retries = retries
        self._failed: dict[Worker, int] = {}
        self._failed_pairs: tuple[Pair, ...] = ()  # in which either worker may be at fault
        self._failed_at = 0.0
        self._workers: tuple[Worker, ...] = ()  # of the latest attempt
        self._retractions = 0  # how many the traffic had seen when an attempt last failed
        self._count = 0
        self._charged = self._is_over = False
        self._began = perf_counter()

    def __enter__(self) -> Self:
        self._retries.active += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._retries.active -= 1
        self._retries.charged -= self._charged

    @property
    def trace(self) -> TraceContext:
        return self._watch.trace or self._reply.trace

    async def select(self, selector: Selector) -> Placement | None:
        """Where the next attempt runs. None once the job is complete, or aborted."""
        if self._is_over:
            return None
        ticket, job_id = self._ticket, self._job.id
        try:
            while not ticket.is_aborted(job_id):
                if placement := await ticket.unless_aborted(self._place(selector), job_id):
                    self._workers = placement.workers
                    return placement
        except AbortedError:
            pass
        (self.resumed_sink or process(self._job, self._reply)).finish(aborted=True)
        return None

    async def run(self, attempt: Awaitable[None], sink: Sink) -> None:
        """A worker's error gets out only if no other attempt may follow."""
        self._watch.lap("building")
        self.is_first = False
        try:
            await attempt
        except WorkerError as error:
            self._recover(error, sink)
        except RetractedError:
            self._watch.lap_dispatch(sink.seconds)
            self._set_aside(sink)
        except OfferedStopsError as error:  # It is nobody's fault, and the client has seen nothing.
            self._watch.lap_dispatch(sink.seconds)
            message = "request %r starts again, and the worker gets no stop strings: %s"
            logger.info(message, self._job.id, error, extra=self._reply.log_fields())
        else:
            self._watch.lap_dispatch(sink.seconds)
            self._is_over = True

    async def _place(self, selector: Selector) -> Placement | None:
        """None where selection must begin again."""
        traffic, retries = self._ticket.traffic, self._retries
        self._watch = self._reply.observer.begin_attempt()
        if self._count:
            await self._back_off()
        if traffic.paused:
            await self._until_resumed()
        if self._count and self.resumed_sink and self._retractions != traffic.retractions:
            self._follow_retraction(self.resumed_sink)
        if self._job.pool.weight_version is not None:
            await self._until_a_worker_has_the_weights()
        job, ticket, is_stream = self._job, self._ticket, self._reply.is_stream
        try:
            selecting = selector.select(
                job, ticket, self._failed, self._failed_pairs, is_stream=is_stream
            )
            if retries.limits.request < math.inf:
                selecting = self._in_time(selecting)
            placement = await selecting
        except NoWorkerError:
            if awaits_weights(job):  # They came to be required while it was held.
                return None
            raise
        self._reply.placed(placement)
        self._watch.lap_selection(placement)
        if not needs_confirming(placement, self._failed_at):
            return placement
        with ExitStack() as unless_used:
            unless_used.enter_context(placement)
            patience = retries.limits.first_token
            try:
                suits = await is_confirmed(placement, self._failed_at, retries.fleet, patience)
            except WorkerError as error:
                self._recover(error, self.resumed_sink or process(placement.job, self._reply))
                return None
            if not suits or traffic.paused:
                return None
            unless_used.pop_all()
        return placement

    async def _in_time(self, selecting: Awaitable[Placement]) -> Placement:
        """A low priority can be held for long."""
        limits = self._retries.limits
        try:
            async with asyncio.timeout(self._reply.arrived + limits.request - perf_counter()):
                return await selecting
        except TimeoutError:
            raise took_too_long(limits) from None

    async def _until_a_worker_has_the_weights(self) -> None:
        traffic = self._ticket.traffic
        while awaits_weights(self._job):
            traffic.waiting += 1
            try:
                await asyncio.sleep(_WEIGHTS_POLL_SECONDS)
            finally:
                traffic.waiting -= 1
            await self._until_resumed()

    async def _until_resumed(self) -> None:
        ticket, job = self._ticket, self._job
        await ticket.traffic.until_resumed(
            Claim(ticket.tenant, job.demand().prompt_tokens, job.rank)
        )

    def _set_aside(self, sink: Sink) -> None:
        """After a retraction. What cannot be continued exactly ends here, with its tokens."""
        ticket, rest = self._ticket, sink.remainder_for_new_weights()
        if rest is not None and all(can_hold(rest, worker) for worker in self._workers):
            self._job, self.resumed_sink = rest, sink
        elif self._may_restart(sink):
            self._job, self.resumed_sink = self._original, None
        else:
            ticket.retraction, self._is_over = "aborted", True
            sink.finish(aborted=True)
            return
        ticket.retraction = ticket.retraction or "retracted"
        self._count, self.waited = 0, 0.0

    def _follow_retraction(self, sink: Sink) -> None:
        """The others were retracted while this job was between a failure and its next attempt."""
        if (rest := sink.remainder_for_new_weights()) is None:
            if not self._may_restart(sink):
                raise AbortedError
            rest, self.resumed_sink = self._original, None
        self._job, self._count = rest, 0

    def _may_restart(self, sink: Sink) -> bool:
        job = self._original
        return not isinstance(job, Relay) and job.hides_retraction and not sink.has_shown

    async def _back_off(self) -> None:
        settings = self._retries.settings
        pause = settings.initial_backoff * settings.multiplier ** min(self._count - 1, 64)
        jitter = 1 + random.uniform(-settings.jitter, settings.jitter)
        await asyncio.sleep(min(pause, settings.max_backoff) * jitter)
        self._began = perf_counter()

    def _recover(self, error: WorkerError, sink: Sink) -> None:
        """Settles on going on or on starting afresh. Raises the error if neither is right."""
        self._watch.lap_dispatch(sink.seconds, error)
        for worker in self._job.pool.workers:
            if worker.url in error.worker_urls:  # With all its ranks.
                self._failed[worker] = self._failed.get(worker, 0) + 1
        if pair_was_silent := len(error.worker_urls) == len(self._workers) == 2:
            self._failed_pairs += ((self._workers[0].health, self._workers[1].health),)
        rest, self._retractions = sink.remainder(), self._ticket.traffic.retractions
        if rest is not None and perf_counter() - self._began > _INNOCENT_AFTER_SECONDS:
            self._count = 0
        if isinstance(error, EngineTimeoutError):
            self.waited = error.waited
            # Our own limits bound a wait that the engine cut short, unless output was lost with it.
            self._count += rest is None and bool(sink.new_ids())
        elif isinstance(error, RemovedError):
            self.waited = 0.0
        else:
            self._failed_at, self.waited = perf_counter(), 0.0
            self._count += 1
        if not error.is_transient:
            raise error
        is_spent = self._count >= self._retries.settings.max_attempts
        if sink.has_shown and (rest is None or is_spent):
            why = sink.obstacle if rest is None else "no attempt is left (--retry-max-retries)"
            error.message += f"; the stream cannot be resumed, because {why}"
            raise error
        if is_spent:
            raise error
        # A job that has waited out a time limit floods nobody, nor one that the operator moves.
        is_free = pair_was_silent or isinstance(error, _FLOOD_NOBODY)
        if rest is not None and (sink.has_shown or self._has_sound_worker(rest)):
            self._job, self.resumed_sink = rest, sink
        elif is_free or self._within_budget():
            self._job, self.resumed_sink = _for_another_try(self._original), None
        else:
            raise error
        self._reply.observer.retried(resumed=self.resumed_sink is not None)
        message = "request %r moves on, after status %d"
        logger.info(message, self._job.id, error.status, extra=self._reply.log_fields())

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
            if worker.health.is_doing_well and worker not in self._failed
            if fits(job, worker)
        )


def note_served(jobs: Sequence[Job], reply: Reply, ticket: Ticket) -> None:
    if jobs and (failed := jobs[0].pool.failed_requests).counted and not ticket.is_aborted():
        failed.served(reply.fingerprint)


def _for_another_try(job: Job) -> Job:
    """The abort of the failed try must not hit this one, so the engine gets a new id."""
    if isinstance(job, Relay):
        return replace(job, id_is_unused=False)
    return job if job.relay is None else replace(job, relay=replace(job.relay, id_is_unused=False))
