"""Policies score the workers that could serve a job. The lowest score wins."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tokenway_pipeline.fleet import Worker
from tokenway_pipeline.preparation.prepared import Job


class Policy(ABC):
    @abstractmethod
    def score(self, job: Job, workers: Sequence[Worker]) -> Sequence[float]:
        """One score for each worker. A tie goes to the one that has waited longest for its turn."""

    def picked(self, job: Job, worker: Worker) -> None:  # noqa: B027
        """For a policy that remembers its choices."""


class RoundRobin(Policy):
    def score(self, job: Job, workers: Sequence[Worker]) -> Sequence[float]:
        return [0] * len(workers)


class Random(Policy):
    def score(self, job: Job, workers: Sequence[Worker]) -> Sequence[float]:
        return [random.random() for _ in workers]


class LeastLoad(Policy):
    def score(self, job: Job, workers: Sequence[Worker]) -> Sequence[float]:
        return [worker.load for worker in workers]
