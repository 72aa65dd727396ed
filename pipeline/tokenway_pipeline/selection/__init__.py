"""Stage 2: filter the workers, score them, and pick one or a pair."""

import itertools
from collections.abc import Sequence

from tokenway_pipeline.errors import FieldError, NoWorkerError, TokenwayError
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.selection.filters import can_serve, fits, split_by_role
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.selection.policies import Policy


class Selector:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._turns = itertools.count(1)

    async def select(self, sample: Sample) -> Placement:
        entries, decodes = split_by_role(
            worker for worker in sample.pool.workers if worker.healthy and fits(sample, worker)
        )
        if not entries:
            raise _why_none(sample)
        first = self._pick(sample, entries)
        if first.role is Role.REGULAR:
            return Placement((first,))
        return Placement((first, self._pick(sample, decodes)))

    def _pick(self, sample: Sample, workers: Sequence[Worker]) -> Worker:
        scored = zip(self._policy.score(sample, workers), workers, strict=True)
        _, best = min(scored, key=lambda pair: (pair[0], pair[1].last_picked))
        best.last_picked = next(self._turns)
        return best


def _why_none(sample: Sample) -> TokenwayError:
    workers = sample.pool.workers
    if sample.needs and can_serve(workers) and not can_serve(w for w in workers if fits(sample, w)):
        return FieldError(
            ", ".join(sample.needs),
            "no one worker, or pair of workers, can honour this",
            code="unsupported_parameter",
        )
    roles = {worker.role for worker in workers if worker.healthy}
    missing = {frozenset({Role.PREFILL}): "decode ", frozenset({Role.DECODE}): "prefill "}
    return NoWorkerError(
        f"no healthy {missing.get(frozenset(roles), '')}worker can take the request"
    )
