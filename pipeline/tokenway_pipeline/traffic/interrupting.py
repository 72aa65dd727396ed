"""Takes this process's requests off the workers, and tells how far that got in the time given."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter

from tokenway_pipeline.base.records import Record
from tokenway_pipeline.traffic import Running, Ticket, Traffic

_POLL_SECONDS = 0.005
# While the requests are awaited, one whose client has read nothing for this long is aborted.
_UNREAD_SECONDS = 10.0


class Interruption(Record):
    """Peers send it to each other, so its fields keep their names. A request counts once."""

    aborted: int = 0
    retracted: int = 0
    # By worker's URL, the ids of the requests that it may still be running.
    unconfirmed: dict[str, list[str]] = {}  # noqa: RUF012


async def await_aborts(traffic: Traffic, tickets: Sequence[Ticket], seconds: float) -> Interruption:
    """For requests that were aborted by their ids."""
    concerned = set(tickets)
    attempts = [a for a, ticket in traffic.running.items() if a.aborted and ticket in concerned]
    return await _outcome(traffic, attempts, tickets, seconds)


async def abort_all(traffic: Traffic, seconds: float, *, spares_unstarted: bool) -> Interruption:
    tickets = [ticket for ticket in traffic.tickets if ticket.has_run or not spares_unstarted]
    for ticket in tickets:
        ticket.abort(None)
    return await _outcome(traffic, list(traffic.running), tickets, seconds)


async def retract_all(traffic: Traffic, seconds: float) -> Interruption:
    running = dict(traffic.running)
    traffic.retractions += 1
    for attempt, ticket in running.items():
        ticket.retraction = None
        attempt.retract()
    await _until_none(list(running), traffic.running.__contains__, perf_counter() + seconds)
    unconfirmed = {running[attempt] for attempt in running if attempt in traffic.running}
    fates = [ticket.retraction for ticket in set(running.values()) - unconfirmed]
    return Interruption(fates.count("aborted"), fates.count("retracted"), _named(traffic, running))


async def drain(traffic: Traffic, seconds: float) -> Interruption:
    """Waits for the running requests, unless the pause ends first."""
    deadline, aborted = perf_counter() + seconds, set()
    while traffic.running and traffic.paused and (now := perf_counter()) < deadline:
        for attempt, ticket in list(traffic.running.items()):
            if now - (attempt.unread_since or now) > _UNREAD_SECONDS:
                aborted.add(ticket)
                ticket.abort(None)
        look_again = min(deadline, now + _UNREAD_SECONDS / 20)
        await _until_none(list(traffic.running), traffic.running.__contains__, look_again)
    aborted.difference_update(traffic.running.values())
    return Interruption(len(aborted), 0, _named(traffic, traffic.running))


async def _outcome(
    traffic: Traffic, attempts: list[Running], tickets: Sequence[Ticket], seconds: float
) -> Interruption:
    deadline = perf_counter() + seconds
    await _until_none(attempts, traffic.running.__contains__, deadline)
    whole = [ticket for ticket in tickets if ticket.is_aborted()]
    await _until_none(whole, traffic.tickets.__contains__, deadline)
    unconfirmed = {traffic.running.get(attempt) for attempt in attempts}
    return Interruption(len(set(tickets) - unconfirmed), 0, _named(traffic, attempts))


async def _until_none(
    awaited: Iterable[object], remains: Callable[[object], bool], deadline: float
) -> None:
    for one in awaited:
        while remains(one):
            if perf_counter() >= deadline:
                return
            await asyncio.sleep(_POLL_SECONDS)


def _named(traffic: Traffic, attempts: Iterable[Running]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for attempt in filter(traffic.running.__contains__, attempts):
        for url in attempt.worker_urls:
            names.setdefault(url, []).append(attempt.job_id)
    return names
