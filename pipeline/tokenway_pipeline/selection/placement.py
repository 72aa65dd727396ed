"""Where a sample runs."""

from dataclasses import dataclass
from typing import Self

from tokenway_pipeline.fleet import Worker


@dataclass(frozen=True, slots=True)
class Placement:
    """One worker, or a prefill worker and a decode worker. It counts as their load in a `with`."""

    workers: tuple[Worker, ...]

    def __enter__(self) -> Self:
        for worker in self.workers:
            worker.load += 1
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.load -= 1
