"""Where a job runs and why, and its entries in the estimates of those workers."""

import json
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from tokenway_pipeline.base.clock import Clock
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.fleet.backlog import Charge
from tokenway_pipeline.fleet.cache import pack
from tokenway_pipeline.preparation.prepared import Job
from tokenway_pipeline.selection.query import Query


class Booking:
    """Made at dispatch, so that the next request of a burst already sees this one."""

    __slots__ = (
        "_charge",
        "_clock",
        "_generation",
        "_on_room",
        "_query",
        "_tokens",
        "cached",
        "queued",
        "worker",
    )

    def __init__(
        self, query: Query, worker: Worker, clock: Clock, on_room: Callable[[], None]
    ) -> None:
        self.worker = worker
        self.cached, self.queued = 0, 0.0  # as they stood when the worker was chosen
        self._query = query
        self._clock = clock
        self._on_room = on_room
        self._tokens = query.prompt_tokens
        self._generation = worker.cache.generation
        self._charge: Charge | None = None
        worker.routed_tokens += self._tokens
        if worker.role is not Role.DECODE:
            [self.cached] = query.cached_tokens([worker])
            [self.queued] = query.queued_tokens([worker])
            uncached, meter = max(1, self._tokens - self.cached), query.job.pool.prefill_speed
            self._charge = worker.backlog.charge(uncached, query.now, meter)
            worker.cache.add(query.blocks()[0])

    @property
    def blocks(self) -> list[int]:
        return self._query.blocks()[0]

    @property
    def charged_tokens(self) -> int:
        """0 on a decode worker, and once the prefill is over."""
        return self._charge.tokens if self._charge else 0

    def end_prefill(self, *, just_now: bool) -> None:
        if self._charge is not None:
            backlog, charge, self._charge = self.worker.backlog, self._charge, None
            (backlog.prefilled if just_now else backlog.give_back)(charge, self._clock.time())
            self._on_room()

    def add_output(self, ids: Sequence[int]) -> list[int]:
        """The next turn will begin with this prompt and this output. Gives the blocks entered."""
        cache = self.worker.cache
        if self.worker.role is Role.REGULAR and cache.generation == self._generation:
            keys, end = self._query.blocks()
            # The last token was never fed back in, so the engine has nothing for it.
            if more := end.advance(pack(ids[:-1]))[0]:
                cache.add(blocks := keys + more)
                return blocks
        return []

    def close(self) -> None:
        self.worker.routed_tokens -= self._tokens
        self.end_prefill(just_now=False)
        if self._query.standing:  # Tenants wait for a place in the batch too.
            self._on_room()


class Pick(Record):
    worker: Worker
    policy: str
    candidates: int
    requests: int  # that the worker had before this one
    booking: Booking | None  # None where the policy needs no estimates, or has no choice


class PlacementListener(Protocol):
    """Hears what becomes of each placement, for other routers that use the same workers."""

    @property
    def has_peers(self) -> bool:
        """Whether any of those routers is alive."""

    def placed(self, placement: "Placement") -> None: ...

    def prefill_ended(self, booking: Booking, *, at_first_token: bool) -> None:
        """It can come more than once, and only the first counts."""

    def output_cached(self, worker: Worker, blocks: list[int]) -> None: ...

    def closed(self, placement: "Placement") -> None: ...


class Placement(Record):
    """One worker, or a prefill and a decode worker. It is their load until a `with` ends."""

    job: Job  # in the form that these workers take
    workers: tuple[Worker, ...]
    picks: tuple[Pick, ...] = ()
    held_seconds: float = 0.0
    listener: PlacementListener | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.load -= 1
        for pick in self.picks:
            if pick.booking:
                pick.booking.close()
        if self.listener:
            self.listener.closed(self)

    def first_output(self, *, is_first_token: bool) -> None:
        """The prefill is over. Only a first token, sent at once, tells how long it took."""
        if self.picks and (booking := self.picks[0].booking):
            booking.end_prefill(just_now=is_first_token)
            if self.listener:
                self.listener.prefill_ended(booking, at_first_token=is_first_token)

    def generated(self, ids: Sequence[int]) -> None:
        if ids and self.picks and (booking := self.picks[0].booking):
            blocks = booking.add_output(ids)
            if blocks and self.listener:
                self.listener.output_cached(booking.worker, blocks)


EXPLAIN_HEADER = "X-Tokenway-Explain"
ROUTE_HEADER = "X-Tokenway-Route"


def explain(placement: Placement) -> dict[str, str]:
    """A header that holds JSON, which is ASCII whatever a worker or a policy is called."""
    legs = [_describe(pick) for pick in placement.picks]
    legs[0]["held_ms"] = round(placement.held_seconds * 1000)
    return {ROUTE_HEADER: json.dumps(legs)}


def _describe(pick: Pick) -> dict[str, object]:
    worker, booking = pick.worker, pick.booking
    facts: dict[str, object] = {
        "worker": worker.url,
        "dp_rank": worker.dp_rank,
        "role": worker.role,
        "policy": pick.policy,
        "candidates": pick.candidates,
        "requests": pick.requests,
    }
    if booking and worker.role is not Role.DECODE:
        facts |= {"cached_tokens": booking.cached, "queued_tokens": round(booking.queued)}
    return facts
