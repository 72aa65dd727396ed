"""After a failure, asks a worker what it serves before it gets a job.

A process that died can have left its port to another model, and the next probe may come too late.
"""

import asyncio

from tokenway_pipeline.base.errors import OwnFaultError, StallError, WorkerError
from tokenway_pipeline.fleet import LiveFleet
from tokenway_pipeline.selection.filters import fits
from tokenway_pipeline.selection.placement import Placement


def needs_confirming(placement: Placement, failed_at: float) -> bool:
    """Whether the job, or one of these workers, has failed since that worker was described."""
    for worker in placement.workers:
        health = worker.health
        if health.described < health.doubted or health.described < failed_at:
            return True
    return False


async def is_confirmed(
    placement: Placement, failed_at: float, fleet: LiveFleet, patience: float
) -> bool:
    """Whether its workers still suit the job. One that cannot say has failed this attempt."""
    for worker in placement.workers:
        health = worker.health
        try:
            async with asyncio.timeout(patience):
                await fleet.confirm(worker, max(health.doubted, failed_at))
        except OwnFaultError as cause:
            raise OwnFaultError(cause.cause) from None
        except (WorkerError, TimeoutError) as cause:
            # A new error, since the jobs that wait for one answer share the cause.
            error = (
                WorkerError(cause.status if cause.is_transient else 502, cause.message)
                if isinstance(cause, WorkerError)
                else StallError(patience)
            )
            error.worker_urls.append(worker.url)
            # They are one trial, too. Each would otherwise double the worker's time out of service.
            is_due = health.may_take_trial(despite_probes=True)
            health.failed(trial=is_due and health.begin_request())
            raise error from None
    job = placement.job
    return all(worker in job.pool.workers and fits(job, worker) for worker in placement.workers)
