"""Stage 4: run a call's legs, at once or in sequence, and push their output into the job's sink."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from tokenway_pipeline.base.settings import TimeLimits
from tokenway_pipeline.building import Call
from tokenway_pipeline.dispatch.attempt import Attempt, RetractedError
from tokenway_pipeline.dispatch.legs import SampleLeg
from tokenway_pipeline.preparation.prepared import Job, Relay
from tokenway_pipeline.processing.sink import Sink
from tokenway_pipeline.traffic import Ticket


async def dispatch(
    call: Call, into: Sink, ticket: Ticket, limits: TimeLimits, waited: float
) -> None:
    """Returns when the job's output is complete. However it ends, every leg is told to stop."""
    attempt, job = Attempt(call, into, ticket, limits, waited), call.placement.job
    start_leg = job.start_leg if isinstance(job, Relay) else SampleLeg
    ticket.listeners.append(attempt.abort)
    try:
        for leg in call.legs[:1] if call.in_sequence else call.legs:
            attempt.open.append(start_leg(leg, attempt))
        into.begin(call, attempt.open[-1].call)
        for part_id in filter(ticket.is_aborted, call.engine_ids):
            attempt.abort(part_id)  # One prompt of a relayed batch, aborted while it waited.
        await attempt.outcome
    finally:
        ticket.listeners.remove(attempt.abort)
        attempt.close()
        into.end(call, attempt.heard)
    call.placement.generated(into.new_ids())
    if attempt.retracted and not into.has_ended():
        raise RetractedError
    into.finish(aborted=attempt.aborted)


async def side_by_side(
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
