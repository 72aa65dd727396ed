"""Policies score the workers that could serve a sample. The lowest score wins."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from tokenway_pipeline.fleet import Worker
from tokenway_pipeline.preparation.prepared import Sample


class Policy(Protocol):
    def score(self, sample: Sample, workers: Sequence[Worker]) -> Sequence[float]:
        """One score for each worker. A tie goes to the one that has waited longest for its turn."""


class RoundRobin:
    def score(self, sample: Sample, workers: Sequence[Worker]) -> Sequence[float]:
        return [0] * len(workers)


class Random:
    def score(self, sample: Sample, workers: Sequence[Worker]) -> Sequence[float]:
        return [random.random() for _ in workers]


class LeastLoad:
    def score(self, sample: Sample, workers: Sequence[Worker]) -> Sequence[float]:
        return [worker.load for worker in workers]


POLICIES: Mapping[str, Callable[[], Policy]] = {
    "round_robin": RoundRobin,
    "random": Random,
    "least_load": LeastLoad,
}
