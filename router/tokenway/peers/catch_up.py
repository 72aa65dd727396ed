"""Gives a peer that is new, or was cut off, what the others have learned about routing."""

import asyncio
import logging
import math
from collections.abc import Iterator
from itertools import takewhile

from tokenway.backends.background import BackgroundCalls
from tokenway.peers.messages import (
    Estimates,
    Event,
    KeyAssigned,
    Method,
    Reconnected,
    RoutingUpdate,
    target_name,
)
from tokenway.peers.publisher import manual_policies
from tokenway.peers.registry_sync import RegistrySync
from tokenway.peers.subscriber import PlacementSubscriber
from tokenway_pipeline.selection import Selector

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 20.0
# For listed workers, when there is no peer to say which of them are up.
_UNVOUCHED_SECONDS = 5.0
# A store drops a listener for which too much is waiting, so a large memory goes in paced parts.
_KEYS_IN_A_MESSAGE = 5000
_PAUSE_SECONDS = 0.002


class CatchUp:
    def __init__(
        self, registry_sync: RegistrySync, subscriber: PlacementSubscriber, selector: Selector
    ) -> None:
        self._peers = peers = registry_sync.peers
        self._registry_sync = registry_sync
        self._subscriber = subscriber
        self._selector = selector
        self._background = BackgroundCalls()
        peers.bus.on(Estimates, self._take_estimates)
        peers.bus.on(Reconnected, self._repeat_recent_keys)

    async def run(self) -> None:
        """Before the first request, so that it finds the workers that the other peers have."""
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._learn()
        except TimeoutError:
            logger.warning("serving without all that the other routers know, which is slow to come")
        self._peers.rpc.register(Method.LIST_ROUTABLE, self._routable)
        self._peers.rpc.register(Method.SEND_ESTIMATES, self._send_estimates)

    async def _learn(self) -> None:
        bus, rpc = self._peers.bus, self._peers.rpc
        # Its own router's processes come first, and then those that were heard last.
        order = [(not p.startswith(bus.router), bus.peers[p], p) for p in self._peers.serving]
        for *_, peer in sorted(order):
            for urls in (await rpc.call(Method.LIST_ROUTABLE, to=peer)).values():
                await self._reach(urls, _PATIENCE_SECONDS / 2)
                await rpc.call(Method.SEND_ESTIMATES, bus.name, to=peer)
                return
        listed = self._peers.state.workers
        await self._reach([url for url in listed if not listed[url].removed], _UNVOUCHED_SECONDS)

    async def _reach(self, urls: list[str], seconds: float) -> None:
        await asyncio.gather(*(self._registry_sync.becomes_routable(url, seconds) for url in urls))

    async def _routable(self) -> list[str]:
        return [worker.url for worker, _ in self._subscriber.targets.values() if worker.healthy]

    async def _send_estimates(self, newcomer: str) -> None:
        await self._send_keys(math.inf, newcomer)
        for name, (worker, _) in list(self._subscriber.targets.items()):
            seconds = max(0.0, worker.backlog.busy_until - self._selector.clock.time())
            if worker.cache.blocks:
                queued = int(seconds * worker.backlog.tokens_per_second)
                # A plain dict of an OrderedDict's items keeps the order of their last use.
                blocks = dict(worker.cache.blocks.items())
                self._peers.bus.send(Estimates(name, blocks, queued), newcomer)
                await asyncio.sleep(_PAUSE_SECONDS)

    def _take_estimates(self, _: str, estimates: Estimates) -> None:
        if target := self._subscriber.targets.get(estimates.target):
            worker, pool = target
            self._selector.note_indexed(pool)
            worker.cache.adopt(estimates.blocks)
            worker.backlog.reported(estimates.queued_tokens, self._selector.clock.time())

    def _repeat_recent_keys(self, _: str, reconnected: Reconnected) -> None:
        bus = self._peers.bus
        # The oldest process speaks for its router.
        if not any(p.startswith(bus.router) and p < bus.name for p in self._peers.serving):
            self._background.start(self._send_keys(reconnected.seconds_away, ""))

    async def _send_keys(self, seconds: float, to: str) -> None:
        for events in self._recent_keys(self._selector.clock.time() - seconds):
            self._peers.bus.send(RoutingUpdate(events), to)
            await asyncio.sleep(_PAUSE_SECONDS)

    def _recent_keys(self, since: float) -> Iterator[list[Event]]:
        for policy in set(manual_policies(self._selector).values()):
            latest_first = reversed(policy.assigned.items())
            recent = list(takewhile(lambda item: item[1].used >= since, latest_first))[::-1]
            for start in range(0, len(recent), _KEYS_IN_A_MESSAGE):
                yield [
                    KeyAssigned(target_name(assignment.worker), digest, assignment.moves)
                    for (digest, _), assignment in recent[start : start + _KEYS_IN_A_MESSAGE]
                ]
