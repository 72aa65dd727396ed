"""Prometheus collectors that cost a request little or nothing.

Counters and histograms are plain numbers: the library's own take a lock for each value, which one
thread does not need. Readings are taken from the router's state at each scrape.
"""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, product

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tokenway.fleet.registry import Registry
from tokenway_pipeline.run import Pipeline
from tokenway_pipeline.traffic import Traffic

_STATES = ("running", "waiting")


class Counter(Collector):
    """`counts` is by label value, or by a tuple of them. The `known` ones show from the start."""

    def __init__(self, name: str, help: str, *labels: str, known: Iterable[str] = ()) -> None:
        self._name, self._help, self._labels = name, help, labels
        self.counts: dict[object, int] = defaultdict(int, dict.fromkeys(known, 0))

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._help, labels=self._labels)
        for key, count in self.counts.items():
            family.add_metric(_label_values(key), count)
        yield family


class Series:
    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.total += value


class Histogram(Collector):
    """`series` is by label value, or by a tuple of them."""

    def __init__(self, name: str, help: str, *labels: str, bounds: Sequence[float]) -> None:
        self._name, self._help, self._labels = name, help, labels
        self._bound_names = [*(str(float(bound)) for bound in bounds), "+Inf"]
        self.series: dict[object, Series] = defaultdict(lambda: Series(bounds))

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._help, labels=self._labels)
        for key, series in self.series.items():
            buckets = list(zip(self._bound_names, accumulate(series.counts), strict=True))
            family.add_metric(_label_values(key), buckets, series.total)
        yield family


def _label_values(key: object) -> list[str]:
    return [str(value) for value in (key if isinstance(key, tuple) else [key])]


class WorkerReadings(Collector):
    """A removed worker leaves no series behind."""

    def __init__(self, fleet: Registry) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        labels = ["worker", "worker_type"]
        healthy = GaugeMetricFamily("tokenway_worker_healthy", "1 if routable.", labels=labels)
        load = GaugeMetricFamily("tokenway_worker_load", "Requests in flight.", labels=labels)
        tokens = CounterMetricFamily(
            "tokenway_worker_tokens",
            "Prompt tokens that a worker was given, and those that it had cached.",
            labels=[*labels, "kind"],
        )
        for member in self._fleet.members:
            names, ranks = [member.worker.url, member.worker.role.value], member.targets
            healthy.add_metric(names, member.worker.healthy)
            load.add_metric(names, member.local_load)
            tokens.add_metric([*names, "prompt"], sum(rank.prompt_tokens for rank in ranks))
            tokens.add_metric([*names, "cached"], sum(rank.cached_tokens for rank in ranks))
        yield from (healthy, load, tokens)


class TenantReadings(Collector):
    def __init__(self, traffic: Traffic, tenants: Callable[[], Iterable[str]]) -> None:
        self._traffic = traffic
        self._tenants = tenants

    def collect(self) -> Iterator[Metric]:
        counts = defaultdict(int, dict.fromkeys(product(self._tenants(), _STATES), 0))
        for ticket in self._traffic.tickets:
            counts[ticket.tenant.name, "running" if ticket.usage.generating else "waiting"] += 1
        family = GaugeMetricFamily(
            "tokenway_tenant_open_requests",
            "Requests that are on a worker, or that wait in the router.",
            labels=["tenant", "state"],
        )
        for labels, count in counts.items():
            family.add_metric(labels, count)
        yield family


class TrafficReadings(Collector):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def collect(self) -> Iterator[Metric]:
        traffic, admission = self._pipeline.traffic, self._pipeline.traffic.admission
        yield GaugeMetricFamily(
            "tokenway_open_requests", "Requests being served, or waiting.", len(traffic.tickets)
        )
        waiting = GaugeMetricFamily(
            "tokenway_waiting_requests", "Requests that wait in the router.", labels=["reason"]
        )
        waiting.add_metric(["queued"], admission.queued)
        waiting.add_metric(["held"], self._pipeline.selector.held)
        waiting.add_metric(["paused"], traffic.waiting)
        yield waiting
        rejections = CounterMetricFamily(
            "tokenway_queue_rejections", "Requests turned away with a 429.", labels=["reason"]
        )
        for reason, count in admission.rejections.items():
            rejections.add_metric([reason], count)
        yield rejections
        yield GaugeMetricFamily(
            "tokenway_tasks", "Tasks on the event loop.", len(asyncio.all_tasks())
        )
