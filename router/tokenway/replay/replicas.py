"""Joins simulated routers with the real sharing code. Only the store between them is a model."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tokenway.sharing.announcing import AnnouncingSelector
from tokenway.sharing.hearing import Hearing
from tokenway.sharing.mesh import Mesh
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.selection import Selector


@dataclass(frozen=True, slots=True)
class _Fleet:
    pools: Mapping[str, Pool]


@dataclass(frozen=True, slots=True)
class _DelayedLink:
    others: Sequence[Mesh]
    seconds: float

    def reaches(self, to: str) -> bool:
        return True

    def send(self, data: bytes) -> None:
        for mesh in self.others:
            asyncio.get_running_loop().call_later(self.seconds, mesh.receive, data, mesh.links[0])


@asynccontextmanager
async def as_replicas(
    selectors: Sequence[Selector], pools: Sequence[Pool], delay_seconds: float
) -> AsyncIterator[Sequence[Selector]]:
    if len(selectors) == 1:
        yield selectors
        return
    meshes = [Mesh(f"{number}/") for number in range(len(selectors))]
    replicas = []
    for mesh, selector, pool in zip(meshes, selectors, pools, strict=True):
        mesh.links.append(_DelayedLink([m for m in meshes if m is not mesh], delay_seconds))
        replicas.append(AnnouncingSelector(selector, mesh))
        Hearing(mesh, _Fleet({pool.name: pool}), replicas[-1])
    beats = [asyncio.create_task(mesh.beat()) for mesh in meshes]
    try:
        await asyncio.gather(*(mesh.join() for mesh in meshes))
        yield replicas
    finally:
        for beat in beats:
            beat.cancel()
