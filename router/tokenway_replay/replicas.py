"""Joins simulated routers with the peers' real code. Only the store between them is a model."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tokenway.peers.bus import MessageBus
from tokenway.peers.publisher import with_publisher
from tokenway.peers.subscriber import PlacementSubscriber
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.selection import Selector


@dataclass(frozen=True, slots=True)
class _Fleet:
    pools: Mapping[str, Pool]


@dataclass(frozen=True, slots=True)
class _DelayedLink:
    others: Sequence[MessageBus]
    seconds: float

    def reaches(self, to: str) -> bool:
        return True

    def send(self, data: bytes) -> None:
        for bus in self.others:
            asyncio.get_running_loop().call_later(self.seconds, bus.receive, data, bus.links[0])


@asynccontextmanager
async def as_replicas(
    selectors: Sequence[Selector], pools: Sequence[Pool], delay_seconds: float
) -> AsyncIterator[Sequence[Selector]]:
    if len(selectors) == 1:
        yield selectors
        return
    buses = [MessageBus(f"{number}/") for number in range(len(selectors))]
    replicas = []
    for bus, selector, pool in zip(buses, selectors, pools, strict=True):
        bus.links.append(_DelayedLink([m for m in buses if m is not bus], delay_seconds))
        replicas.append(with_publisher(selector, bus))
        PlacementSubscriber(bus, _Fleet({pool.name: pool}), replicas[-1])
    heartbeats = [asyncio.create_task(bus.send_heartbeats()) for bus in buses]
    try:
        await asyncio.gather(*(bus.join() for bus in buses))
        yield replicas
    finally:
        for heartbeat in heartbeats:
            heartbeat.cancel()
