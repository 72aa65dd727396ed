"""Stage 2: filter the workers, score them, and pick one or a pair."""

import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from tokenway_pipeline.clock import Clock
from tokenway_pipeline.fleet import Pool, Role, Worker
from tokenway_pipeline.preparation.prepared import Job
from tokenway_pipeline.selection.booking import Booking
from tokenway_pipeline.selection.filters import candidates, form_for, likeliest
from tokenway_pipeline.selection.holding import Holding
from tokenway_pipeline.selection.placement import Pick, Placement
from tokenway_pipeline.selection.policies import Policy, winner
from tokenway_pipeline.selection.query import Query
from tokenway_pipeline.selection.shortage import why_none


class NamedPolicy(NamedTuple):
    name: str
    policy: Policy


class Selector:
    def __init__(self, policies: Mapping[Role, NamedPolicy], clock: Clock) -> None:
        self.policies = policies
        self.clock = clock
        self._holding = Holding(clock)
        self._turns = itertools.count(1)
        self._indexed_pools: set[Pool] = set()

    @property
    def held(self) -> int:
        """How many jobs wait for a worker to have room."""
        return self._holding.count

    async def select(
        self,
        job: Job,
        failed: Mapping[Worker, int],
        until_resumed: Callable[[], Awaitable[None]] | None = None,
    ) -> Placement:
        """`failed` counts how often each worker has failed this job.

        A job that was held awaits `until_resumed`, since traffic may have been paused meanwhile.
        """
        query = Query(job, self.clock.time())
        entries, decodes = candidates(job)
        likely = likeliest(entries, failed)
        if not self._must_wait(query, likely):
            return self._place(query, entries, likely, decodes, failed)
        arrived = query.now
        uncached = query.prompt_tokens - max(query.cached_tokens(likely))
        seconds = uncached / job.pool.prefill_speed.tokens_per_second
        async with self._holding.turn(lambda: _awaited(job, failed), seconds):
            if until_resumed:
                await until_resumed()
            query.now = self.clock.time()
            entries, decodes = candidates(job)
            likely = likeliest(entries, failed)
            return self._place(query, entries, likely, decodes, failed, query.now - arrived)

    def forget_prefixes(self) -> None:
        """The workers' caches were flushed, or their weights have changed."""
        for pool in self._indexed_pools:
            for worker in pool.workers:
                worker.cache.clear()

    def _must_wait(self, query: Query, workers: Sequence[Worker]) -> bool:
        # On a guessed speed, a worker could be thought full while it stands idle.
        return (
            len(workers) > 1
            and query.job.pool.prefill_speed.is_measured
            and self.policies[workers[0].role].policy.holds_requests
            and self._holding.must_wait(workers, query.now)
        )

    def _place(
        self,
        query: Query,
        entries: Sequence[Worker],
        likely: Sequence[Worker],
        decodes: Sequence[Worker],
        failed: Mapping[Worker, int],
        held: float = 0.0,
    ) -> Placement:
        if not entries:
            raise why_none(query.job)
        first = self._choose(query, likely)
        job = form_for(query.job, first) or query.job
        if first.role is Role.REGULAR:
            return Placement(job, (first,), (self._book(query, first, len(entries)),), held)
        pairing = first.profile.pairing
        partners = [w for w in decodes if w.relays == first.relays and w.profile.pairing == pairing]
        # Before anything is booked, since a user's policy may raise.
        second = self._choose(query, likeliest(partners, failed))
        picks = self._book(query, first, len(entries)), self._book(query, second, len(partners))
        return Placement(job, (first, second), picks, held)

    def _choose(self, query: Query, workers: Sequence[Worker]) -> Worker:
        best = workers[0]
        policy = self.policies[best.role].policy
        if len(workers) > 1:
            best = workers[winner(workers, list(policy.score(query, workers)))]
        best.last_picked = next(self._turns)
        policy.picked(query, best)
        return best

    def _book(self, query: Query, worker: Worker, among: int) -> Pick:
        name, policy = self.policies[worker.role]
        booking = None
        # A worker without a rival costs no hashing.
        if policy.uses_estimates and (among > 1 or query.job.pool.has_rival(worker)):
            self._indexed_pools.add(query.job.pool)
            booking = Booking(query, worker, self.clock, self._holding.look_again)
        return Pick(worker, name, among, worker.requests, booking)


def _awaited(job: Job, failed: Mapping[Worker, int]) -> list[Worker]:
    """The workers at which it waits for room. There are none while their speed is a guess."""
    return likeliest(candidates(job)[0], failed) if job.pool.prefill_speed.is_measured else []
