"""Enters the other peers' requests in this one's estimates, as if it had placed them itself."""

from collections import defaultdict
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
from tokenway.peers.publisher import manual_policies
from tokenway_pipeline.fleet import Fleet, Pool, Worker
from tokenway_pipeline.fleet.backlog import Charge
from tokenway_pipeline.selection import Selector

# A charge whose end was never heard is forgotten this long after it was due.
_OVERDUE_SECONDS = 60.0


class PlacementSubscriber:
    def __init__(self, bus: MessageBus, fleet: Fleet, selector: Selector) -> None:
        self._manual = manual_policies(selector)
        self._fleet = fleet
        self._selector = selector
        self._pools: Mapping[str, Pool] = {}
        self._targets: dict[str, tuple[Worker, Pool]] = {}
        # Both by peer.
        self._loads: dict[str, dict[Worker, tuple[int, int]]] = defaultdict(dict)
        self._charges: dict[str, dict[int, tuple[Worker, Charge]]] = defaultdict(dict)
        bus.on(RoutingUpdate, self._receive)
        bus.at_departure.append(self._forget)

    @property
    def targets(self) -> Mapping[str, tuple[Worker, Pool]]:
        if (pools := self._fleet.pools) is not self._pools:
            self._pools = pools
            self._targets = {target_name(w): (w, p) for p in pools.values() for w in p.workers}
        return self._targets

    def _receive(self, peer: str, update: RoutingUpdate) -> None:
        targets, now = self.targets, self._selector.clock.time()
        for event in update.events:
            self._apply(peer, event, now)
        loads = {targets[name][0]: load for name, load in update.loads.items() if name in targets}
        if update.has_every_load:
            loads = dict.fromkeys(self._loads[peer], (0, 0)) | loads
            charges = self._charges[peer]
            for number in [n for n, (_, c) in charges.items() if c.due < now - _OVERDUE_SECONDS]:
                del charges[number]
        for worker, load in loads.items():
            self._set_load(peer, worker, load)
        self._selector.look_again()

    def _apply(self, peer: str, event: Event, now: float) -> None:
        if isinstance(event, PrefillEnded):
            if charged := self._charges[peer].pop(event.number, None):
                backlog = charged[0].backlog
                (backlog.prefilled if event.at_first_token else backlog.give_back)(charged[1], now)
            return
        if event.target not in self._targets:
            return
        worker, pool = self._targets[event.target]
        match event:
            case PrefillQueued(_, number, tokens):
                charge = worker.backlog.charge(tokens, now, pool.prefill_speed)
                self._charges[peer][number] = (worker, charge)
            case PrefixCached(_, blocks):
                self._selector.note_indexed(pool)
                worker.cache.add(blocks)
            case KeyAssigned(_, digest, moves):
                if policy := self._manual.get(worker.role):
                    policy.learn(digest, worker, moves, now)

    def _set_load(self, peer: str, worker: Worker, load: tuple[int, int]) -> None:
        before = self._loads[peer].pop(worker, (0, 0))
        requests, tokens = load[0] - before[0], load[1] - before[1]
        worker.load += requests
        worker.peer_load += requests
        worker.routed_tokens += tokens
        worker.peer_tokens += tokens
        if load != (0, 0):
            self._loads[peer][worker] = load

    def _forget(self, peer: str) -> None:
        ends: list[Event] = [
            PrefillEnded(number, False) for number in reversed(self._charges[peer])
        ]
        self._receive(peer, RoutingUpdate(ends, has_every_load=True))
        del self._loads[peer], self._charges[peer]
