"""Metrics that are read from the router's state at each scrape, and so cost a request nothing."""

import asyncio
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenway.fleet.registry import Registry
from tokenway_pipeline.run import Pipeline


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
            load.add_metric(names, member.own_load)
            tokens.add_metric([*names, "prompt"], sum(rank.prompt_tokens for rank in ranks))
            tokens.add_metric([*names, "cached"], sum(rank.cached_tokens for rank in ranks))
        yield from (healthy, load, tokens)


class TrafficReadings(Collector):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def collect(self) -> Iterator[Metric]:
        traffic, admission = self._pipeline.traffic, self._pipeline.admission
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
