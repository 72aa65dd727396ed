"""Stage 2: filter the workers, score them, and pick one or a pair."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from tokenway_pipeline.base.clock import Clock
from tokenway_pipeline.base.tenants import DEFAULT_TENANT
from tokenway_pipeline.fleet import Lineup, Pool, Role, Worker
from tokenway_pipeline.preparation.prepared import Job, Sample
from tokenway_pipeline.selection.filters import (
    Pair,
    candidates,
    likeliest_entries,
    likeliest_partners,
    why_none,
)
from tokenway_pipeline.selection.holding import PATIENCE, Holding, is_long_prefill
from tokenway_pipeline.selection.placement import Booking, Pick, Placement, PlacementListener
from tokenway_pipeline.selection.policies import Chooser
from tokenway_pipeline.selection.query import Query
from tokenway_pipeline.selection.room import reservation, seconds_until_room
from tokenway_pipeline.selection.standing import RecentPriorities
from tokenway_pipeline.traffic import Ticket
from tokenway_pipeline.traffic.queue import LEVELS, Claim

# Before any `priority`, so that a broken stream does not wait behind its tenant's whole backlog.
_RANK_OF_A_RETRY = -(2**64)


class NamedPolicy(NamedTuple):
    name: str
    policy: Chooser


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
        self._priorities = RecentPriorities()
        self.has_tenants = False  # from the first request of a tenant other than the default

    @property
    def held(self) -> int:
        """How many jobs wait for a worker to have room."""
        return self._holding.count

    async def select(
        self,
        job: Job,
        ticket: Ticket,
        failed: Mapping[Worker, int],
        failed_pairs: Sequence[Pair] = (),
        *,
        is_stream: bool = True,
    ) -> Placement:
        """`failed` counts how often each worker has failed this job.

        A job may be held until some worker has room. Among tenants, whatever the policy, it is
        then held until the chosen one has.
        """
        query = Query(job, self.clock.time())
        if self.has_tenants or ticket.tenant.name != DEFAULT_TENANT.name:
            self.has_tenants = True
            level, tokens = LEVELS[ticket.tenant.priority], query.prompt_tokens
            query.standing = self._priorities.note(
                job.pool, level, tokens, query.now, is_stream=is_stream
            )
        entries, decodes = candidates(job)
        likely = likeliest_entries(entries, decodes, failed, failed_pairs)
        while True:
            if (query.standing or self._must_wait(query, likely)) and await self._hold(
                query, ticket, failed, likely
            ):
                entries, decodes = candidates(job)
                likely = likeliest_entries(entries, decodes, failed, failed_pairs)
            if not entries:
                raise why_none(job)
            first = self._choose(query, likely)
            if query.standing and await self._hold(query, ticket, failed, likely, first):
                entries, decodes = candidates(job)
                likely = likeliest_entries(entries, decodes, failed, failed_pairs)
                if first not in likely:
                    continue
            return self._place(query, first, entries, decodes, failed, failed_pairs)

    def forget_prefixes(self) -> None:
        """The workers' caches were flushed, or their weights have changed."""
        for pool in self._indexed_pools:
            pool.clear_caches()

    def note_indexed(self, pool: Pool) -> None:
        """Prefixes were entered for its workers from outside, and must be forgotten in time too."""
        self._indexed_pools.add(pool)

    def look_again(self) -> None:
        """The estimates were changed from outside, which may have made room for a held job."""
        self._holding.look_again()

    def _must_wait(self, query: Query, workers: Lineup) -> bool:
        if len(workers) < 2 or not self.policies[workers[0].role].policy.holds_requests:
            return False
        pool = query.job.pool
        # On a guessed speed, a worker could be thought full while it stands idle.
        if pool.prefill_speed.is_measured and self._holding.must_wait(workers, query.now):
            return True
        return self._listener is not None and self._staggers(query, workers)

    def _staggers(self, query: Query, workers: Lineup) -> bool:
        """Whether it lets the shorter prefills of its peers choose first."""
        pool = query.job.pool
        return (
            self._listener is not None
            and self._listener.has_peers
            and len(workers) > 1
            and is_long_prefill(query.prompt_tokens, pool)  # spares a short prompt the look-up
            and is_long_prefill(query.prompt_tokens - query.most_cached_tokens(workers), pool)
        )

    async def _hold(
        self,
        query: Query,
        ticket: Ticket,
        failed: Mapping[Worker, int],
        likely: Lineup,
        chosen: Worker | None = None,
    ) -> bool:
        """Whether it waited. Its room must be taken before anything else is awaited."""
        job, holding, key = query.job, self._holding, chosen or tuple(likely)
        until_room = partial(seconds_until_room, query, failed, chosen)
        staggers = chosen is None and self._staggers(query, likely)
        if not likely or (not staggers and holding.is_free(key, until_room)):
            return False
        cached = query.most_cached_tokens(Lineup([chosen]) if chosen else likely)
        uncached = query.prompt_tokens - cached
        seconds = uncached / job.pool.prefill_speed.tokens_per_second
        if chosen is None:
            await holding.stagger(seconds)
        rank = _RANK_OF_A_RETRY if failed and query.standing else job.rank
        claim = Claim(ticket.tenant, query.prompt_tokens, rank)
        deadline = query.arrived + PATIENCE * seconds
        with reservation(query, chosen, uncached) if chosen else nullcontext():
            async with holding.turn(key, claim, deadline, until_room) as turn:
                await ticket.traffic.until_resumed(claim)  # Traffic may have been paused meanwhile.
        if query.standing:
            ticket.turns_for_workers.append(turn)
        query.now = self.clock.time()
        return True

    def _place(
        self,
        query: Query,
        first: Worker,
        entries: Sequence[Worker],
        decodes: Lineup,
        failed: Mapping[Worker, int],
        failed_pairs: Sequence[Pair],
    ) -> Placement:
        job = query.job
        if isinstance(job, Sample) and job.relay and job.is_relayed_to(first):
            job = job.relay
        workers: tuple[Worker, ...]
        picks: tuple[Pick, ...]
        if first.role is Role.REGULAR:
            workers, picks = (first,), (self._book(query, first, len(entries)),)
        else:
            partners = decodes.by_pairing[first.profile.pairing]
            # Before anything is booked, since a user's policy may raise.
            second = self._choose(query, likeliest_partners(first, partners, failed, failed_pairs))
            workers = first, second
            picks = self._book(query, first, len(entries)), self._book(query, second, len(partners))
        for worker in workers:
            worker.load += 1
        placement = Placement(job, workers, picks, query.now - query.arrived, self._listener)
        if self._listener:
            self._listener.placed(placement)
        return placement

    def _choose(self, query: Query, workers: Lineup) -> Worker:
        best = workers[0]
        policy = self.policies[best.role].policy
        if len(workers) > 1:
            best = policy.choose_among(query, workers)
        best.last_picked = next(self._turns)
        policy.picked(query, best)
        return best

    def _book(self, query: Query, worker: Worker, among: int) -> Pick:
        name, policy = self.policies[worker.role]
        booking = None
        # A worker without a rival costs no hashing, unless tenants compete for it.
        if query.standing or (
            policy.uses_estimates and (among > 1 or query.job.pool.has_rival(worker))
        ):
            self._indexed_pools.add(query.job.pool)
            booking = Booking(query, worker, self.clock, self._holding.look_again)
        return Pick(worker, name, among, worker.requests, booking)
