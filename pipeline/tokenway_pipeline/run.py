"""The five stages, in order. Start reading here."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from tokenway_pipeline.admission import Admission
from tokenway_pipeline.building import build
from tokenway_pipeline.dispatch import dispatch
from tokenway_pipeline.dispatch.confirming import is_confirmed, needs_confirming
from tokenway_pipeline.dispatch.retrying import Attempts, Retries
from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.fleet import LiveFleet
from tokenway_pipeline.observing import Observer, Stopwatch
from tokenway_pipeline.ports import Client
from tokenway_pipeline.preparation import prepare
from tokenway_pipeline.preparation.prepared import Job, Request
from tokenway_pipeline.processing import process
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.settings import TimeLimits
from tokenway_pipeline.traffic import AbortedError, Ticket, Traffic


@dataclass(frozen=True, slots=True)
class Pipeline:
    fleet: LiveFleet
    selector: Selector
    traffic: Traffic
    admission: Admission
    retries: Retries
    time_limits: TimeLimits
    strict_outputs: bool

    async def run(self, request: Request, client: Client, observer: Observer) -> None:
        """Answer one request. Cancelling this call stops its work on every worker."""
        with Ticket(self.traffic) as ticket:
            admitted = await self._admit(ticket, observer)
            try:
                watch = Stopwatch(observer)
                prepared = await prepare(request, self.fleet.catalog)
                watch.lap("preparation")
                ticket.name(prepared.id, prepared.part_ids())
                with Reply(prepared, request, client, observer, self.strict_outputs) as reply:
                    await _side_by_side(prepared.jobs, lambda job: self._serve(job, reply, ticket))
            finally:
                if admitted:
                    self.admission.leave()

    async def _serve(self, job: Job, reply: Reply, ticket: Ticket) -> None:
        """A retry, or the rest of an output whose worker died, starts again at selection."""
        sink = None
        with self.retries.begin(job) as attempts:
            while True:
                watch = reply.observer.begin_attempt()
                placement = await self._select(attempts, ticket)
                if placement is None:
                    return (sink or process(attempts.job, reply)).finish(aborted=True)
                with placement:
                    reply.placed(placement)
                    watch.lap_selection(placement)
                    try:
                        if needs_confirming(placement, attempts) and not await self._confirm(
                            placement, attempts, ticket
                        ):
                            continue
                        trace = watch.trace or reply.trace
                        call = build(placement, reply.is_stream, self.time_limits, trace)
                        watch.lap("building")
                        sink = sink or process(placement.job, reply)
                        await dispatch(call, sink, ticket, self.time_limits, attempts.waited)
                    except WorkerError as error:
                        sink = sink or process(placement.job, reply)
                        watch.lap_dispatch(sink.seconds, error)
                        sink = attempts.recover(error, sink)
                    else:
                        return watch.lap_dispatch(sink.seconds)

    async def _admit(self, ticket: Ticket, observer: Observer) -> bool:
        """False for a request that was aborted meanwhile. It goes on only to get its reply."""
        try:
            # While weights are updated, the workers may all be unregistered.
            if self.traffic.paused and not self.fleet.pools:
                await ticket.unless_aborted(self.traffic.until_resumed())
            if not self.admission.try_enter():
                await ticket.unless_aborted(self.admission.wait_to_enter(observer))
        except AbortedError:
            return False
        return True

    async def _select(self, attempts: Attempts, ticket: Ticket) -> Placement | None:
        """None when the job is aborted before it has a worker."""

        async def wait_and_select() -> Placement:
            await attempts.back_off()
            await self.traffic.until_resumed()
            return await self.selector.select(
                attempts.job, attempts.failed, self.traffic.until_resumed
            )

        if ticket.is_aborted(attempts.job.id):
            return None
        try:
            return await ticket.unless_aborted(wait_and_select(), attempts.job.id)
        except AbortedError:
            return None

    async def _confirm(self, placement: Placement, attempts: Attempts, ticket: Ticket) -> bool:
        """False when selection must begin again."""
        if ticket.is_aborted(attempts.job.id):
            return False
        asking = is_confirmed(placement, attempts, self.fleet, self.time_limits.first_token)
        try:
            return await ticket.unless_aborted(asking, attempts.job.id) and not self.traffic.paused
        except AbortedError:
            return False


async def _side_by_side(
    jobs: Sequence[Job], serve: Callable[[Job], Coroutine[Any, Any, None]]
) -> None:
    """The first failure cancels the rest."""
    if len(jobs) == 1:
        await serve(jobs[0])
        return
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(serve(job))
                # Other clients' tokens get through between the samples of a large batch.
                await asyncio.sleep(0)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
