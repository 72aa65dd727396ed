"""Selection among peers: it tells them what it has placed where, and keeps out of their way."""

import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Self

from msgspec.structs import asdict

from tokenway.sharing.mesh import Mesh
from tokenway.sharing.news import Assigned, Cached, Charged, Discharged, target_name
from tokenway.sharing.outbox import Outbox
from tokenway_pipeline.fleet import Pool, Worker
from tokenway_pipeline.preparation.prepared import Job
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.selection.holding import Holding
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.selection.query import Query
from tokenway_pipeline.selection.sticky import Manual

# Peers that get a burst at one moment would all choose the same idle worker. So a long prefill
# first waits this share of its own time, and its news goes at once: the shorter choose first.
_HESITATION = 0.02
_LONG_PREFILL_SECONDS = 0.05


class _AnnouncedPlacement(Placement, kw_only=True):
    outbox: Outbox
    unfinished: list[int]  # the number of its charge, until that ends

    def __enter__(self) -> Self:
        self.outbox.add_loads(self.workers)
        return Placement.__enter__(self)

    def __exit__(self, *_: object) -> None:
        Placement.__exit__(self)
        self._discharge(at_first_token=False)
        self.outbox.add_loads(self.workers)

    def first_output(self, *, is_first_token: bool) -> None:
        Placement.first_output(self, is_first_token=is_first_token)
        self._discharge(at_first_token=is_first_token)

    def generated(self, ids: Sequence[int]) -> None:
        if (booking := self.picks[0].booking) and (blocks := booking.add_output(ids)):
            self.outbox.add(Cached(target_name(booking.worker), blocks))

    def _discharge(self, *, at_first_token: bool) -> None:
        if self.unfinished:
            self.outbox.add(Discharged(self.unfinished.pop(), at_first_token))


class AnnouncingSelector(Selector):
    """A lone router uses the plain selector, and so pays for none of this."""

    def __init__(self, plain: Selector, mesh: Mesh) -> None:
        super().__init__(plain.policies, plain.clock)
        self._holding = Holding(self.clock, _HESITATION)
        self._mesh = mesh
        self._outbox = Outbox(mesh, self.clock)
        self._numbers = itertools.count()
        self.manual = {role: p for role, (_, p) in self.policies.items() if isinstance(p, Manual)}
        for policy in self.manual.values():
            policy.has_peers = True

    def note_indexed(self, pool: Pool) -> None:
        self._indexed_pools.add(pool)

    def look_again(self) -> None:
        """A peer's news can make room for a request that is held."""
        self._holding.look_again()

    async def select(
        self,
        job: Job,
        failed: Mapping[Worker, int],
        until_resumed: Callable[[], Awaitable[None]] | None = None,
    ) -> Placement:
        placement, unfinished = await super().select(job, failed, until_resumed), []
        if (booking := placement.picks[0].booking) and (tokens := booking.charged_tokens):
            target, number = target_name(booking.worker), next(self._numbers)
            self._outbox.add(Charged(target, number, tokens), Cached(target, booking.blocks))
            unfinished.append(number)
            if _is_long(tokens, job.pool):
                self._outbox.hurry()
        for worker in placement.workers:
            if job.routing_key is not None and (policy := self.manual.get(worker.role)):
                digest, moves = policy.assignment(job.routing_key, worker)
                self._outbox.add(Assigned(target_name(worker), digest, moves))
        return _AnnouncedPlacement(**asdict(placement), outbox=self._outbox, unfinished=unfinished)

    def _must_wait(self, query: Query, workers: Sequence[Worker]) -> bool:
        pool = query.job.pool
        return super()._must_wait(query, workers) or (
            len(workers) > 1
            and bool(self._mesh.peers)
            and self.policies[workers[0].role].policy.holds_requests
            and _is_long(query.prompt_tokens, pool)
            and _is_long(query.prompt_tokens - max(query.cached_tokens(workers)), pool)
        )


def _is_long(tokens: int, pool: Pool) -> bool:
    return tokens > _LONG_PREFILL_SECONDS * pool.prefill_speed.tokens_per_second
