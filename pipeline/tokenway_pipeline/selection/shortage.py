"""Says why no worker can take a job."""

from tokenway_pipeline.errors import NoWorkerError, TokenwayError
from tokenway_pipeline.fleet import Role, can_serve
from tokenway_pipeline.preparation.prepared import Job, Sample
from tokenway_pipeline.preparation.refusals import no_one_can_honour


def why_none(job: Job) -> TokenwayError:
    if isinstance(job, Sample) and job.weight_version is not None:
        return NoWorkerError(
            f"the worker failed, and no other can go on with weight version {job.weight_version!r}"
        )
    workers = job.pool.workers
    loras = {name for name in ((job.lora,) if isinstance(job, Sample) else job.loras) if name}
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
