"""Where a job runs."""

from dataclasses import dataclass
from typing import Self

from tokenway_pipeline.fleet import Worker
from tokenway_pipeline.preparation.prepared import Job


@dataclass(frozen=True, slots=True)
class Placement:
    """One worker, or a prefill worker and a decode worker. It counts as their load in a `with`."""

    job: Job  # in the form that these workers take
    workers: tuple[Worker, ...]

    def __enter__(self) -> Self:
        for worker in self.workers:
            worker.load += 1
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.load -= 1
