"""The requests in flight: admits them, and lets a trainer abort them or hold back new ones."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterable
from typing import Any, Literal, Protocol, Self, TypeVar

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.fleet import LiveFleet
from tokenway_pipeline.fleet.health import Health
from tokenway_pipeline.ports.observer import Observer
from tokenway_pipeline.traffic.admission import Admission
from tokenway_pipeline.traffic.limits import Charge, Limits
from tokenway_pipeline.traffic.queue import Claim, FairQueue, Turn
from tokenway_pipeline.traffic.usage import Usage

T = TypeVar("T")
# Hears the id that was aborted, or None for the whole request.
AbortListener = Callable[[str | None], None]


class AbortedError(Exception):
    """The request was aborted while it waited in the router."""


class Arrival(Protocol):
    """A request whose body has not been read."""

    @property
    def tenant(self) -> Tenant: ...

    @property
    def usage(self) -> Usage: ...

    def claim(self, fleet: LiveFleet) -> Claim:
        """Asked only if it has to wait."""


class Running(Protocol):
    """An attempt at a job, for as long as a worker may be running it."""

    aborted: bool

    @property
    def job_id(self) -> str: ...

    @property
    def worker_urls(self) -> list[str]: ...

    @property
    def unread_since(self) -> float | None:
        """Since when it is held back, because its client does not read."""

    def retract(self) -> None:
        """Stop the work, so that it can go on later from its tokens."""

    def leave(self, removed: Container[Health]) -> bool:
        """Go on without these workers, as if they had died. Whether it was on one."""


class Ticket:
    """One request's place among those in flight, until the end of a `with`."""

    __slots__ = (
        "_aborted",
        "_aborted_prefixes",
        "_alias",
        "_ids",
        "_request_id",
        "charge",
        "has_run",
        "is_admitted",
        "listeners",
        "observer",
        "retraction",
        "tenant",
        "traffic",
        "turn_at_admission",
        "turns_for_workers",
        "usage",
    )

    def __init__(
        self, traffic: "Traffic", observer: Observer, tenant: Tenant, usage: Usage
    ) -> None:
        self.traffic = traffic
        self.observer = observer
        self.tenant = tenant
        self.usage = usage
        self.charge: Charge | None = None  # if its tenant has limits
        self.is_admitted = False
        # Where it waited, on an estimate of its tokens.
        self.turn_at_admission: Turn[Any] | None = None
        self.turns_for_workers: list[Turn[Any]] = []
        self.has_run = False  # whether a worker has had any of it
        self.retraction: Literal["retracted", "aborted"] | None = None  # what the last one did
        self._request_id: str | None = None
        self._alias: str | None = None
        self._ids: tuple[str, ...] = ()
        self._aborted: set[str | None] = set()
        self._aborted_prefixes: tuple[str, ...] = ()  # before it had its ids
        self.listeners: list[AbortListener] = []
        traffic.tickets.add(self)
        traffic.unnamed.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object = None, error: object = None, *_: object) -> None:
        traffic = self.traffic
        self.usage.has_failed = error is not None and isinstance(error, TokenwayError)
        if self.charge is not None:
            self.charge.close()
        if self.turn_at_admission or self.turns_for_workers:
            self._correct_turns()
        if self.is_admitted:
            traffic.admission.leave()
        traffic.tickets.discard(self)
        traffic.unnamed.discard(self)
        for name in self._ids:
            traffic.by_id[name].remove(self)
            if not traffic.by_id[name]:
                del traffic.by_id[name]

    def _correct_turns(self) -> None:
        """A job claims only its prompt, so each is charged an even part of the output."""
        tokens, usage = self.usage.tokens(), self.usage
        if turn := self.turn_at_admission:
            turn.correct(tokens - turn.claim.tokens)
        for turn in self.turns_for_workers:
            turn.correct(usage.completion_tokens / max(1, len(usage.jobs)))

    def name(self, request_id: str, part_ids: Iterable[str], alias: str | None = None) -> None:
        """Give the ids by which the request, or one prompt of its batch, can be aborted."""
        self._request_id, self._alias = request_id, alias
        self._ids = tuple({request_id, alias or request_id, *part_ids})
        self.traffic.unnamed.discard(self)
        for name in self._ids:
            self.traffic.by_id.setdefault(name, []).append(self)
        if prefixes := self._aborted_prefixes:
            self._aborted.update(name for name in self._ids if name.startswith(prefixes))
        if request_id in self._aborted or alias in self._aborted:
            self._aborted.add(None)

    def abort(self, name: str | None) -> None:
        name = None if name in (self._request_id, self._alias) else name
        self._aborted.add(name)
        for listener in self.listeners.copy():
            listener(name)

    def abort_prefix(self, prefix: str) -> bool:
        """Whether it has an id that begins so."""
        if not self._ids:
            self._aborted_prefixes += (prefix,)
        names = [name for name in self._ids if name.startswith(prefix)]
        for name in [None] if self._request_id in names else names:
            self.abort(name)
        return bool(names)

    def is_aborted(self, part_id: str | None = None) -> bool:
        return None in self._aborted or part_id in self._aborted

    async def unless_aborted(self, waiting: Awaitable[T], part_id: str | None = None) -> T:
        """Raises AbortedError as soon as the request is aborted, which it must not be yet."""
        task, interrupted = asyncio.current_task(), False
        assert task is not None

        def interrupt(_: str | None) -> None:
            nonlocal interrupted
            if self.is_aborted(part_id) and not interrupted:
                interrupted = task.cancel()

        self.listeners.append(interrupt)
        try:
            return await waiting
        except asyncio.CancelledError:
            if interrupted and not task.uncancel():
                raise AbortedError from None
            raise
        finally:
            self.listeners.remove(interrupt)


class Traffic:
    def __init__(self, admission: Admission, fleet: LiveFleet) -> None:
        self.admission = admission
        self.limits = Limits()
        self._fleet = fleet
        self.tickets: set[Ticket] = set()
        self.unnamed: set[Ticket] = set()  # whose bodies have not been read yet
        self.by_id: dict[str, list[Ticket]] = {}
        # An aborted attempt stays here until its workers confirm, even when its request has ended.
        self.running: dict[Running, Ticket] = {}
        self.retractions = 0
        self.waiting = 0  # for the end of a pause, or for a worker to get the new weights
        self.paused = False
        self._until_resumed: FairQueue[asyncio.Future[None]] = FairQueue()

    async def admit(self, request: Arrival, observer: Observer) -> Ticket:
        """A request that is aborted while it waits goes on without a place, to get its reply."""
        tenant, usage = request.tenant, request.usage
        ticket = Ticket(self, observer, tenant, usage)
        try:
            if tenant.max_concurrent_requests is not None or tenant.tokens_per_minute is not None:
                ticket.charge = await self.limits.admit(tenant, usage)
            # While weights are updated, the workers may all be unregistered.
            if self.paused and not self._fleet.pools:
                await ticket.unless_aborted(self.until_resumed(request.claim(self._fleet)))
            if not self.admission.try_enter():
                waiting = self.admission.wait_to_enter(observer, request.claim(self._fleet))
                ticket.turn_at_admission = await ticket.unless_aborted(waiting)
            ticket.is_admitted = True
        except AbortedError:
            pass
        except BaseException:
            ticket.__exit__()
            raise
        return ticket

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused, queue = False, self._until_resumed
        while queue.count:
            queue.serve(turn := queue.first())
            if not turn.waiter.cancelled():
                turn.waiter.set_result(None)

    async def until_resumed(self, claim: Claim) -> None:
        while self.paused:
            turn = self._until_resumed.add(asyncio.get_running_loop().create_future(), claim, 0.0)
            self.waiting += 1
            try:
                await turn.waiter
            finally:
                self.waiting -= 1
                if turn.is_waiting:
                    self._until_resumed.remove(turn)

    def abort(self, request_id: str) -> list[Ticket]:
        """By the whole id. Gives the requests that had it."""
        found = list(self.by_id.get(request_id, ()))
        for ticket in [*found, *self.unnamed]:
            ticket.abort(request_id)
        return found

    def abort_prefix(self, prefix: str) -> list[Ticket]:
        return [ticket for ticket in list(self.tickets) if ticket.abort_prefix(prefix)]

    def abort_all(self) -> None:
        for ticket in list(self.tickets):
            ticket.abort(None)

    @property
    def has_only_aborted(self) -> bool:
        return all(attempt.aborted for attempt in self.running)

    def busy_workers(self, *, only_aborted: bool = False) -> set[str]:
        """Their URLs."""
        attempts = [attempt for attempt in self.running if attempt.aborted or not only_aborted]
        return {url for attempt in attempts for url in attempt.worker_urls}
