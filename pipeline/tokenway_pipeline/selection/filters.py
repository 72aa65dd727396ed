"""Keeps the workers that can serve a job, and of those the ones most likely to be alive."""

from collections.abc import Iterable, Mapping

from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.preparation.prepared import Job, Relay, Sample


def form_for(job: Job, worker: Worker) -> Job | None:
    """The job as this worker takes it: as tokens, or as the client's body."""
    if isinstance(job, Relay):
        return job if worker.relays else None
    return job.relay if worker.relays else job


def fits(job: Job, worker: Worker) -> bool:
    form, profile = form_for(job, worker), worker.profile
    if isinstance(form, Sample):
        if len(form.prompt_ids) > (profile.max_prompt_length or len(form.prompt_ids)):
            return False
        if form.weight_version not in (None, profile.weight_version):
            return False
    return form is not None and (not form.needs or profile.features.issuperset(form.needs.values()))


def split_by_role(workers: Iterable[Worker]) -> tuple[list[Worker], list[Worker]]:
    """The workers at which a job can start, and the decode workers. A pair speaks one protocol."""
    entries: list[Worker] = []
    decodes: list[Worker] = []
    for worker in workers:
        (decodes if worker.role is Role.DECODE else entries).append(worker)
    kinds = {worker.relays for worker in decodes}
    return [w for w in entries if w.role is Role.REGULAR or w.relays in kinds], decodes


def can_serve(workers: Iterable[Worker]) -> bool:
    """Whether these hold a regular worker, or both halves of a pair."""
    return bool(split_by_role(workers)[0])


def likeliest(workers: list[Worker], failed: Mapping[Worker, int]) -> list[Worker]:
    """Never empty, unless `workers` is: a fleet that looks dead is tried all the same."""
    healthy = [worker for worker in workers if worker.health.routable]
    if len(healthy) < len(workers) and not failed:
        # When most look dead, the probes are more likely to be wrong than the workers.
        doubt = 2 * len(healthy) < len(workers)
        healthy = [
            worker
            for worker in workers
            if worker.health.routable or worker.health.may_take_trial(despite_probes=doubt)
        ]
    best = healthy or workers
    if failed:
        fewest = min((failed.get(worker, 0) for worker in best), default=0)
        best = [worker for worker in best if failed.get(worker, 0) == fewest]
        # Other requests may have found one of them dead a moment ago.
        best = [worker for worker in best if not worker.health.failures] or best
    return best
