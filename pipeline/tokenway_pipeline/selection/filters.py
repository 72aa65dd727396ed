"""Keeps the workers that can serve a job, and of those the ones most likely to be alive."""

from collections.abc import Mapping

from tokenway_pipeline.fleet import Worker, split_by_role
from tokenway_pipeline.preparation.fields import Fields
from tokenway_pipeline.preparation.prepared import Job, Relay, Route


def form_for(job: Job, worker: Worker) -> Job | None:
    """The job as this worker takes it: as tokens, or as the client's body."""
    if isinstance(job, Relay):
        return job if worker.relays else None
    return job.relay if worker.relays else job


def fits(job: Job, worker: Worker) -> bool:
    return bool(fitting(job, [worker]))


def fitting(job: Job, workers: list[Worker]) -> list[Worker]:
    """A pass for each condition that applies, since a call for each worker would cost more."""
    if isinstance(job, Relay):
        if job.route.generates:
            kept = [worker for worker in workers if worker.relays and not worker.profile.embeds]
        else:  # A server that does not say what it makes may be asked, unless another one says.
            embeds = job.route is Route.EMBEDDINGS and job.pool.has_embedder()
            kept = [w for w in workers if w.relays and (w.profile.embeds or not embeds)]
        if job.loras:
            kept = _with_loras(job, set(filter(None, job.loras)), kept)
        elif job.pool.aliases:  # Servers of several models need not list the same ones.
            name = Fields(job.fields)["model"]
            if name != job.pool.name:
                kept = [worker for worker in kept if name in worker.profile.model_names] or kept
        return _with_features(job, kept)
    length, embeds = len(job.prompt_ids), job.embeds
    kept = [
        w
        for w in workers
        if not w.relays and w.profile.embeds is embeds
        if length <= (w.profile.max_prompt_length or length)
    ]
    if job.lora is not None:
        kept = _with_loras(job, {job.lora}, kept)
    if job.weight_version is not None:
        kept = [worker for worker in kept if worker.profile.weight_version == job.weight_version]
    kept = _with_features(job, kept)
    return kept + fitting(job.relay, workers) if job.relay else kept


def _with_loras(job: Job, loras: set[str], workers: list[Worker]) -> list[Worker]:
    having = set(job.pool.workers_with(loras))
    return [worker for worker in workers if worker in having]


def _with_features(job: Job, workers: list[Worker]) -> list[Worker]:
    if not job.needs:
        return workers
    needs = frozenset(job.needs.values())
    return [worker for worker in workers if needs <= worker.profile.features]


def candidates(job: Job) -> tuple[list[Worker], list[Worker]]:
    """Of the workers that fit the job: those at which it can start, and the decode workers."""
    entries, decodes = split_by_role(fitting(job, job.pool.workers))
    if decodes and len(alive := [worker for worker in decodes if worker.healthy]) < len(decodes):
        entries = split_by_role(entries + alive)[0] or entries
    return entries, decodes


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
