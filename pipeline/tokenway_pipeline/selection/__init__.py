"""Stage 2: filter the workers, score them, and pick one or a pair."""

import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from tokenway_pipeline.base.clock import Clock
from tokenway_pipeline.fleet import Pool, Role, Worker
from tokenway_pipeline.preparation.prepared import Job, Sample
from tokenway_pipeline.selection.filters import (
    Pair,
    candidates,
    likeliest,
    likeliest_entries,
    likeliest_partners,
    why_none,
)
from tokenway_pipeline.selection.holding import Holding, is_long_prefill
from tokenway_pipeline.selection.placement import Booking, Pick, Placement, PlacementListener
from tokenway_pipeline.selection.policies import Policy, winner
from tokenway_pipeline.selection.query import Query


class NamedPolicy(NamedTuple):
    name: str
    policy: Policy


class Selector:
    def __init__(
        self,
        policies: Mapping[Role, NamedPolicy],
        clock: Clock,
        listener: PlacementListener | None = None,
    ) -> None:
        self.policies = policies
        self.clock = clock
        self._listener = listener
        self._holding = Holding(clock, among_peers=listener is not None)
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
        failed_pairs: Sequence[Pair] = (),
    ) -> Placement:
        """`failed` counts how often each worker has failed this job.

        A job that was held awaits `until_resumed`, since traffic may have been paused meanwhile.
        """
        query = Query(job, self.clock.time())
        entries, decodes = candidates(job)
        likely = likeliest_entries(entries, decodes, failed, failed_pairs)
        if not self._must_wait(query, likely):
            return self._place(query, entries, likely, decodes, failed, failed_pairs)
        arrived = query.now
        uncached = query.prompt_tokens - max(query.cached_tokens(likely))
        seconds = uncached / job.pool.prefill_speed.tokens_per_second
        async with self._holding.turn(lambda: _awaited(job, failed), seconds):
            if until_resumed:
                await until_resumed()
            query.now = self.clock.time()
            entries, decodes = candidates(job)
            likely = likeliest_entries(entries, decodes, failed, failed_pairs)
            held = query.now - arrived
            return self._place(query, entries, likely, decodes, failed, failed_pairs, held)

    def forget_prefixes(self) -> None:
        """The workers' caches were flushed, or their weights have changed."""
        for pool in self._indexed_pools:
            for worker in pool.workers:
                worker.cache.clear()

    def note_indexed(self, pool: Pool) -> None:
        """Prefixes were entered for its workers from outside, and must be forgotten in time too."""
        self._indexed_pools.add(pool)

    def look_again(self) -> None:
        """The estimates were changed from outside, which may have made room for a held job."""
        self._holding.look_again()

    def _must_wait(self, query: Query, workers: Sequence[Worker]) -> bool:
        if len(workers) < 2 or not self.policies[workers[0].role].policy.holds_requests:
            return False
        pool = query.job.pool
        # On a guessed speed, a worker could be thought full while it stands idle.
        if pool.prefill_speed.is_measured and self._holding.must_wait(workers, query.now):
            return True
        return (
            self._listener is not None
            and self._listener.has_peers
            and is_long_prefill(query.prompt_tokens, pool)  # spares a short prompt the look-up
            and is_long_prefill(query.prompt_tokens - max(query.cached_tokens(workers)), pool)
        )

    def _place(
        self,
        query: Query,
        entries: Sequence[Worker],
        likely: Sequence[Worker],
        decodes: Sequence[Worker],
        failed: Mapping[Worker, int],
        failed_pairs: Sequence[Pair],
        held: float = 0.0,
    ) -> Placement:
        if not entries:
            raise why_none(query.job)
        first = self._choose(query, likely)
        job = query.job
        if isinstance(job, Sample) and job.relay and job.is_relayed_to(first):
            job = job.relay
        workers: tuple[Worker, ...]
        picks: tuple[Pick, ...]
        if first.role is Role.REGULAR:
            workers, picks = (first,), (self._book(query, first, len(entries)),)
        else:
            partners = [w for w in decodes if w.profile.pairing == first.profile.pairing]
            # Before anything is booked, since a user's policy may raise.
            second = self._choose(query, likeliest_partners(first, partners, failed, failed_pairs))
            workers = first, second
            picks = self._book(query, first, len(entries)), self._book(query, second, len(partners))
        for worker in workers:
            worker.load += 1
        placement = Placement(job, workers, picks, held, self._listener)
        if self._listener:
            self._listener.placed(placement)
        return placement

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
