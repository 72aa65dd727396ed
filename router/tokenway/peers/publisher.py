"""Tells the other peers, in batches, what this one has placed where."""

import asyncio
import itertools
from collections.abc import Mapping

from tokenway.peers.bus import MessageBus
from tokenway.peers.messages import (
    Event,
    KeyAssigned,
    PrefillEnded,
    PrefillQueued,
    PrefixCached,
    RoutingUpdate,
    target_name,
)
from tokenway_pipeline.base.clock import Clock
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.selection.holding import is_long_prefill
from tokenway_pipeline.selection.placement import Booking, Placement
from tokenway_pipeline.selection.sticky import Manual

# An update after a quiet spell goes at once. What follows it is gathered for this long.
_BATCH_SECONDS = 0.005


def with_publisher(selector: Selector, bus: MessageBus) -> Selector:
    """A lone router keeps its plain selector, and so pays for none of this."""
    manual = manual_policies(selector)
    for policy in manual.values():
        policy.has_peers = True
    publisher = PlacementPublisher(bus, selector.clock, manual)
    return Selector(selector.policies, selector.clock, publisher)


def manual_policies(selector: Selector) -> dict[Role, Manual]:
    return {role: p for role, (_, p) in selector.policies.items() if isinstance(p, Manual)}


class PlacementPublisher:
    """The selector's `PlacementListener`."""

    def __init__(self, bus: MessageBus, clock: Clock, manual: Mapping[Role, Manual]) -> None:
        self._bus = bus
        self._clock = clock
        self._manual = manual
        self._numbers = itertools.count()
        self._prefills: dict[Booking, int] = {}  # the number of each, until it ends
        self._events: list[Event] = []
        self._changed: set[Worker] = set()
        self._busy: set[Worker] = set()
        self._timer: asyncio.Handle | None = None
        bus.at_heartbeat.append(self._send_every_load)

    @property
    def has_peers(self) -> bool:
        return bool(self._bus.peers)

    def placed(self, placement: Placement) -> None:
        job = placement.job
        if (booking := placement.picks[0].booking) and (tokens := booking.charged_tokens):
            target, number = target_name(booking.worker), next(self._numbers)
            self._prefills[booking] = number
            self._add(PrefillQueued(target, number, tokens), PrefixCached(target, booking.blocks))
            if is_long_prefill(tokens, job.pool):  # The longer ones of its burst are waiting.
                self._send_soon()
        for worker in placement.workers:
            if job.routing_key is not None and (policy := self._manual.get(worker.role)):
                digest, moves = policy.assignment(job.routing_key, worker)
                self._add(KeyAssigned(target_name(worker), digest, moves))
        self._add_loads(placement)

    def prefill_ended(self, booking: Booking, *, at_first_token: bool) -> None:
        if (number := self._prefills.pop(booking, None)) is not None:
            self._add(PrefillEnded(number, at_first_token))

    def output_cached(self, worker: Worker, blocks: list[int]) -> None:
        self._add(PrefixCached(target_name(worker), blocks))

    def closed(self, placement: Placement) -> None:
        if booking := placement.picks[0].booking:
            self.prefill_ended(booking, at_first_token=False)
        self._add_loads(placement)

    def _add(self, *events: Event) -> None:
        self._events += events
        if self._timer is None:
            self._send_soon()

    def _add_loads(self, placement: Placement) -> None:
        """They are read when the update is sent."""
        self._changed.update(placement.workers)
        self._add()

    def _send_soon(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._clock.call_later(0, self._send)

    def _send(self) -> None:
        self._timer = None
        if self._events or self._changed:
            self._bus.send(RoutingUpdate(self._events, _local_loads(self._changed)))
            self._busy |= self._changed
            self._events, self._changed = [], set()
            self._timer = self._clock.call_later(_BATCH_SECONDS, self._send)

    def _send_every_load(self) -> None:
        self._busy = {w for w in self._busy | self._changed if w.load > w.peer_load}
        self._bus.send(RoutingUpdate(loads=_local_loads(self._busy), has_every_load=True))


def _local_loads(workers: set[Worker]) -> dict[str, tuple[int, int]]:
    # One that was removed and registered again has two objects, and the new one counts.
    ordered = sorted(workers, key=lambda worker: worker.last_picked)
    return {
        target_name(w): (w.load - w.peer_load - w.reserved, w.routed_tokens - w.peer_tokens)
        for w in ordered
    }
