"""Stage 2: filter the workers, score them, and pick one or a pair."""

import itertools
from collections.abc import Mapping, Sequence

from tokenway_pipeline.errors import FieldError, NoWorkerError, TokenwayError
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.preparation.prepared import Job, Sample
from tokenway_pipeline.selection.filters import can_serve, fits, form_for, likeliest, split_by_role
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.selection.policies import Policy


class Selector:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._turns = itertools.count(1)

    async def select(self, job: Job, failed: Mapping[Worker, int]) -> Placement:
        """`failed` counts how often each worker has failed this job."""
        entries, decodes = split_by_role(w for w in job.pool.workers if fits(job, w))
        if not entries:
            raise _why_none(job)
        if decodes and not any(worker.healthy for worker in decodes):
            entries = [worker for worker in entries if worker.role is Role.REGULAR] or entries
        first = self._pick(job, likeliest(entries, failed))
        job = form_for(job, first) or job
        if first.role is Role.REGULAR:
            return Placement(job, (first,))
        partners = [worker for worker in decodes if worker.relays == first.relays]
        return Placement(job, (first, self._pick(job, likeliest(partners, failed))))

    def forget_prefixes(self) -> None:
        """The workers' caches were flushed, or their weights have changed."""

    def _pick(self, job: Job, workers: Sequence[Worker]) -> Worker:
        scored = zip(self._policy.score(job, workers), workers, strict=True)
        _, best = min(scored, key=lambda pair: (pair[0], pair[1].last_picked))
        best.last_picked = next(self._turns)
        self._policy.picked(job, best)
        return best


def _why_none(job: Job) -> TokenwayError:
    if isinstance(job, Sample) and job.weight_version is not None:
        return NoWorkerError(
            f"the worker failed, and no other can go on with weight version {job.weight_version!r}"
        )
    workers = job.pool.workers
    if job.needs and can_serve(workers):
        return FieldError(
            ", ".join(job.needs),
            "no one worker, or pair of workers, can honour this",
            code="unsupported_parameter",
        )
    roles = {worker.role for worker in workers}
    missing = {frozenset({Role.PREFILL}): "decode ", frozenset({Role.DECODE}): "prefill "}
    return NoWorkerError(f"no {missing.get(frozenset(roles), '')}worker can take the request")
