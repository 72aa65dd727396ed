"""Keeps the workers that can serve a sample."""

from collections.abc import Iterable

from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.preparation.prepared import Sample


def fits(sample: Sample, worker: Worker) -> bool:
    profile = worker.profile
    longest = profile.max_prompt_length
    if longest is not None and len(sample.prompt_ids) > longest:
        return False
    return not sample.needs or profile.features.issuperset(sample.needs.values())


def split_by_role(workers: Iterable[Worker]) -> tuple[list[Worker], list[Worker]]:
    """The workers at which a request can start, and the decode workers."""
    entries: list[Worker] = []
    decodes: list[Worker] = []
    for worker in workers:
        (decodes if worker.role is Role.DECODE else entries).append(worker)
    if not decodes:
        entries = [worker for worker in entries if worker.role is Role.REGULAR]
    return entries, decodes


def can_serve(workers: Iterable[Worker]) -> bool:
    """Whether these hold a regular worker, or both halves of a pair."""
    return bool(split_by_role(workers)[0])
