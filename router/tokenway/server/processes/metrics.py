"""Merges the metrics of a router's processes. The parent does it, since it outlives them."""

import asyncio
from collections.abc import Callable, Container, Iterable, Sequence
from operator import add
from typing import Any

from prometheus_client import Metric, ProcessCollector
from prometheus_client.registry import Collector

from tokenway.observability.metrics import Metrics
from tokenway.peers import PARENT, Peers
from tokenway.peers.messages import Method

# What a killed process counted since it was last asked is lost.
_REFRESH_SECONDS = 5.0
# Every other value is added up.
_RULES: dict[str, Callable[[float, float], float]] = {
    "tokenway_worker_healthy": min,
    "process_start_time_seconds": min,
    # The limit is on each process.
    "process_open_fds": max,
    "process_max_fds": min,
}

# Name, help, type, and each sample's name, labels and value.
Family = tuple[str, str, str, list[tuple[str, dict[str, str], float]]]


def report_to_parent(metrics: Metrics, peers: Peers) -> None:
    """Makes a serving process's `gather` give the whole router's metrics."""

    async def own() -> list[Family]:
        return _flatten(metrics.collect())

    async def merged() -> list[Metric]:
        answers = await peers.rpc.call(Method.ALL_METRICS, to=peers.bus.router + PARENT)
        return _merge(answers.values())

    peers.rpc.register(Method.OWN_METRICS, own)
    metrics.of_all_processes = merged


class MergedMetrics:
    def __init__(
        self, peers: Peers, living: Callable[[], Container[str | None]], *own: Collector
    ) -> None:
        self._peers = peers
        self._living = living
        self._own = [ProcessCollector(registry=None), *own]
        self._latest: dict[str, Sequence[Family]] = {}  # by process
        self._of_the_dead: list[Family] = []
        self._in_turn = asyncio.Lock()
        peers.rpc.register(Method.ALL_METRICS, self._flat)

    async def gather(self) -> list[Metric]:
        async with self._in_turn:
            bus, latest = self._peers.bus, self._latest
            latest |= await self._peers.rpc.call(Method.OWN_METRICS, to=bus.router)
            for process in [process for process in latest if process not in self._living()]:
                counts = [family for family in latest.pop(process) if family[2] != "gauge"]
                self._of_the_dead = _flatten(_merge([self._of_the_dead, counts]))
            if latest:
                self._forget_removed_workers()
        own = _flatten(family for collector in self._own for family in collector.collect())
        return _merge([*latest.values(), own, self._of_the_dead])

    async def keep_recent(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await self.gather()

    async def _flat(self) -> list[Family]:
        return _flatten(await self.gather())

    def _forget_removed_workers(self) -> None:
        families = (family for report in self._latest.values() for family in report)
        known = {None, *(sample[1].get("worker") for *_, samples in families for sample in samples)}
        for *_, samples in self._of_the_dead:
            samples[:] = [sample for sample in samples if sample[1].get("worker") in known]


def _flatten(families: Iterable[Metric]) -> list[Family]:
    return [
        (f.name, f.documentation, f.type, [(s.name, s.labels, s.value) for s in f.samples])
        for f in families
    ]


def _merge(reports: Iterable[Sequence[Family]]) -> list[Metric]:
    merged: dict[str, tuple[Metric, dict[Any, float]]] = {}
    for report in reports:
        for name, documentation, kind, samples in report:
            _, values = merged.setdefault(name, (Metric(name, documentation, kind), {}))
            combine = _RULES.get(name, add)
            for sample, labels, value in samples:
                key = (sample, tuple(labels.items()))
                values[key] = combine(values[key], value) if key in values else value
    for family, values in merged.values():
        for (sample, label_pairs), value in values.items():
            family.add_sample(sample, dict(label_pairs), value)
    return [family for family, _ in merged.values()]
