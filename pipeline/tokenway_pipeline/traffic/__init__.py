"""The requests in flight: admits them, and lets a trainer abort them or hold back new ones."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Self, TypeVar

from tokenway_pipeline.fleet import Fleet
from tokenway_pipeline.ports.observer import Observer
from tokenway_pipeline.traffic.admission import Admission

T = TypeVar("T")
# Hears the id that was aborted, or None for the whole request.
AbortListener = Callable[[str | None], None]


class AbortedError(Exception):
    """The request was aborted while it waited in the router."""


class Ticket:
    """One request's place among those in flight, until the end of a `with`."""

    __slots__ = (
        "_aborted",
        "_done",
        "_ids",
        "_request_id",
        "is_admitted",
        "listeners",
        "observer",
        "traffic",
    )

    def __init__(self, traffic: "Traffic", observer: Observer) -> None:
        self.traffic = traffic
        self.observer = observer
        self.is_admitted = False
        self._request_id: str | None = None
        self._ids: tuple[str, ...] = ()
        self._aborted: set[str | None] = set()
        self._done: asyncio.Event | None = None
        self.listeners: list[AbortListener] = []
        traffic.tickets.add(self)
        traffic.unnamed.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        traffic = self.traffic
        if self.is_admitted:
            traffic.admission.leave()
        traffic.tickets.discard(self)
        traffic.unnamed.discard(self)
        for name in self._ids:
            traffic.by_id[name].remove(self)
            if not traffic.by_id[name]:
                del traffic.by_id[name]
        if self._done is not None:
            self._done.set()

    def name(self, request_id: str, part_ids: Iterable[str]) -> None:
        """Give the ids by which the request, or one prompt of its batch, can be aborted."""
        self._request_id = request_id
        self._ids = tuple({request_id, *part_ids})
        self.traffic.unnamed.discard(self)
        for name in self._ids:
            self.traffic.by_id.setdefault(name, []).append(self)
        if request_id in self._aborted:
            self._aborted.add(None)

    def abort(self, name: str | None) -> None:
        name = None if name == self._request_id else name
        self._aborted.add(name)
        for listener in self.listeners.copy():
            listener(name)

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

    async def ended(self) -> None:
        if self in self.traffic.tickets:
            self._done = self._done or asyncio.Event()
            await self._done.wait()


class Traffic:
    def __init__(self, admission: Admission, fleet: Fleet) -> None:
        self.admission = admission
        self._fleet = fleet
        self.tickets: set[Ticket] = set()
        self.unnamed: set[Ticket] = set()  # whose bodies have not been read yet
        self.by_id: dict[str, list[Ticket]] = {}
        self.waiting = 0  # for the end of a pause
        self._flowing = asyncio.Event()
        self._flowing.set()

    async def admit(self, observer: Observer) -> Ticket:
        """A request that is aborted while it waits goes on without a place, to get its reply."""
        ticket = Ticket(self, observer)
        try:
            # While weights are updated, the workers may all be unregistered.
            if self.paused and not self._fleet.pools:
                await ticket.unless_aborted(self.until_resumed())
            if not self.admission.try_enter():
                await ticket.unless_aborted(self.admission.wait_to_enter(observer))
            ticket.is_admitted = True
        except AbortedError:
            pass
        except BaseException:
            ticket.__exit__()
            raise
        return ticket

    @property
    def paused(self) -> bool:
        return not self._flowing.is_set()

    def pause(self) -> None:
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    async def until_resumed(self) -> None:
        while self.paused:
            self.waiting += 1
            try:
                await self._flowing.wait()
            finally:
                self.waiting -= 1

    def abort(self, request_id: str) -> int:
        """By the whole id, never by a prefix. Gives the number of requests that had it."""
        found = self.by_id.get(request_id, [])
        for ticket in [*found, *self.unnamed]:
            ticket.abort(request_id)
        return len(found)

    def abort_all(self) -> list[Ticket]:
        tickets = list(self.tickets)
        for ticket in tickets:
            ticket.abort(None)
        return tickets
