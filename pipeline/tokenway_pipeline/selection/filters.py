"""Keeps the workers that can serve a job, and of those the ones most likely to be alive."""

from bisect import bisect_left
from collections.abc import Container, Hashable, Mapping

from tokenway_pipeline.base.errors import NoWorkerError, TokenwayError
from tokenway_pipeline.fleet import Lineup, Role, Worker, can_serve, split_by_role
from tokenway_pipeline.fleet.health import Health
from tokenway_pipeline.preparation.audit import no_one_can_honour
from tokenway_pipeline.preparation.prepared import Job, Relay, Sample

Pair = tuple[Health, Health]  # of a prefill and a decode worker, with all their ranks
_MOST_KINDS_OF_JOB = 256  # whose candidates a pool keeps
_LONGEST_ADAPTER_NAMES = 1024


def fits(job: Job, worker: Worker) -> bool:
    return bool(fitting(job, [worker]))


def fitting(job: Job, workers: list[Worker]) -> list[Worker]:
    """A pass for each condition that applies, since a call for each worker would cost more."""
    if job.pool.weight_version is not None:
        workers = [worker for worker in workers if not job.pool.is_behind(worker)]
    return _able(job, workers)


def awaits_weights(job: Job) -> bool:
    """Whether only workers that lack the required weights could serve it."""
    able = _able(job, job.pool.workers)
    return can_serve(able) and not can_serve(w for w in able if not job.pool.is_behind(w))


def can_hold(job: Job, worker: Worker) -> bool:
    """Whether the prompt is short enough."""
    most = worker.profile.max_prompt_length
    return isinstance(job, Relay) or most is None or len(job.prompt_ids) <= most


def _able(job: Job, workers: list[Worker]) -> list[Worker]:
    if isinstance(job, Relay):
        return _equipped(job, job.takers(workers))
    length, embeds = len(job.prompt_ids), job.embeds
    kept = [
        w
        for w in workers
        if not (w.relays and job.is_relayed_to(w)) and w.profile.embeds is embeds
        if length <= (w.profile.max_prompt_length or length)
    ]
    if job.weight_version is not None:
        kept = [worker for worker in kept if worker.profile.weight_version == job.weight_version]
    kept = _equipped(job, kept)
    if job.relay:
        kept += _able(job.relay, list(filter(job.is_relayed_to, workers)))
    return kept


def _equipped(job: Job, workers: list[Worker]) -> list[Worker]:
    """Those with the job's adapters and features."""
    if loras := job.loras:
        having = set(job.pool.workers_with(set(filter(None, loras))))
        workers = [worker for worker in workers if worker in having]
    if not job.needs:
        return workers
    needs = frozenset(job.needs.values())
    return [worker for worker in workers if needs <= worker.profile.features]


def _kind(job: Job) -> Hashable:
    """All that `fitting` reads of a job. Jobs of one kind fit the same workers."""
    shared = job.pool.weight_version, tuple(job.needs.values()), tuple(job.loras)
    if isinstance(job, Relay):
        return shared, job.takers_key()
    length = bisect_left(job.pool.prompt_limits, len(job.prompt_ids))
    relay = job.relay and _kind(job.relay)
    return shared, length, job.embeds, job.over_http, job.weight_version, relay


def candidates(job: Job) -> tuple[Lineup, Lineup]:
    """Of the workers that fit the job: those at which it can start, and the decode workers."""
    known, kind = job.pool.candidates, _kind(job)
    if found := known.get(kind):
        return found
    entries, decodes = split_by_role(fitting(job, job.pool.workers))
    if decodes and len(alive := [worker for worker in decodes if worker.healthy]) < len(decodes):
        entries = split_by_role(entries + alive)[0] or entries
    found = Lineup(entries), Lineup(decodes)
    if len(known) == _MOST_KINDS_OF_JOB:
        known.clear()
    if len(repr(job.loras)) <= _LONGEST_ADAPTER_NAMES:  # A client can name any adapters.
        known[kind] = found
    return found


def likeliest(workers: Lineup, failed: Mapping[Worker, int]) -> Lineup:
    """Never empty, unless `workers` is: a fleet that looks dead is tried all the same."""
    healthy = workers.in_service
    if len(healthy) < len(workers) and not failed:
        # When most look dead, the probes are more likely to be wrong than the workers.
        doubt = 2 * len(healthy) < len(workers)
        trials = {
            w for w in workers.out_of_service if w.health.may_take_trial(despite_probes=doubt)
        }
        if trials:
            healthy = Lineup([w for w in workers if w.health.routable or w in trials])
    best = healthy or workers
    if failed:
        fewest = min((failed.get(worker, 0) for worker in best), default=0)
        best = Lineup(worker for worker in best if failed.get(worker, 0) == fewest)
        # Other requests may have found one of them dead a moment ago.
        best = Lineup(worker for worker in best if not worker.health.failures) or best
    return best


def untried_partners(
    prefill: Worker, decodes: list[Worker], failed_pairs: Container[Pair]
) -> list[Worker]:
    """The decode workers in service with which it has not failed this job."""
    return [
        worker
        for worker in decodes
        if worker.healthy and worker.profile.pairing == prefill.profile.pairing
        if (prefill.health, worker.health) not in failed_pairs
    ]


def likeliest_entries(
    entries: Lineup,
    decodes: list[Worker],
    failed: Mapping[Worker, int],
    failed_pairs: Container[Pair],
) -> Lineup:
    if failed_pairs:
        untried = Lineup(
            w
            for w in entries.in_service
            if w.role is Role.REGULAR or untried_partners(w, decodes, failed_pairs)
        )
        entries = untried or entries
    return likeliest(entries, failed)


def likeliest_partners(
    prefill: Worker,
    partners: Lineup,
    failed: Mapping[Worker, int],
    failed_pairs: Container[Pair],
) -> Lineup:
    """A pair that was silent is split up, for every job. That shows which half is at fault."""
    if (silent_with := prefill.health.silent_with) or failed_pairs:
        untried = untried_partners(prefill, partners, failed_pairs)
        partners = Lineup(
            [w for w in untried if w.health not in silent_with] or untried or partners
        )
    return likeliest(partners, failed)


def why_none(job: Job) -> TokenwayError:
    if isinstance(job, Sample) and job.weight_version is not None:
        return NoWorkerError(
            f"the worker failed, and no other can go on with weight version {job.weight_version!r}"
        )
    workers = job.pool.workers
    loras = set(filter(None, job.loras))
    if loras and can_serve(workers):
        names = ", ".join(repr(name[:200]) for name in sorted(loras))
        return NoWorkerError(f"no worker, or pair of workers, can take the request with {names}")
    if job.needs and can_serve(workers):
        return no_one_can_honour(job.needs)
    roles = {worker.role for worker in workers}
    if roles == {Role.PREFILL, Role.DECODE} and not can_serve(workers):
        return NoWorkerError(
            "no prefill worker has the engine, protocol and KV connector of a decode worker"
        )
    missing = {frozenset({Role.PREFILL}): "decode ", frozenset({Role.DECODE}): "prefill "}
    return NoWorkerError(f"no {missing.get(frozenset(roles), '')}worker can take the request")
