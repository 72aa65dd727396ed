"""Prometheus metrics. No label holds text from a client."""

import asyncio
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenway.fleet.registry import Registry
from tokenway.observability.histograms import Histogram
from tokenway_pipeline.ports import Stage

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_STAGE_BUCKETS = (0.00005, 0.0002, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600)


class Metrics:
    def __init__(self, fleet: Registry) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_FleetCollector(fleet))
        self.requests = Counter(
            "tokenway_requests",
            "Finished requests. A broken stream has its error's status; a hang-up has 499.",
            ["route", "status"],
            registry=registry,
        )
        self.tokens = Counter(
            "tokenway_tokens", "Tokens of each engine request.", ["kind"], registry=registry
        )
        self.mismatches = Counter(
            "tokenway_output_mismatches",
            "Outputs that disagreed with themselves or with the request.",
            ["output"],
            registry=registry,
        )
        self.retries = Counter(
            "tokenway_retries",
            "Moves to another worker: a resume goes on from the tokens so far, a restart does not.",
            ["kind"],
            registry=registry,
        )
        self.first_token = Histogram(
            "tokenway_time_to_first_token_seconds",
            "From a request's arrival to its first token from a worker.",
            "route",
            _LATENCY_BUCKETS,
        )
        self.stages = Histogram(
            "tokenway_stage_seconds",
            "Time in each stage. Dispatch is the wait for the worker.",
            "stage",
            _STAGE_BUCKETS,
        )
        registry.register(self.first_token)
        registry.register(self.stages)

    async def gather(self) -> list[Metric]:
        """All that `/metrics` and the status page show."""
        return list(self._registry.collect())

    def app(self) -> web.Application:
        async def scrape(_: web.Request) -> web.Response:
            headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            body = generate_latest(_Gathered(await self.gather()))
            return web.Response(body=body, headers=headers)

        app = web.Application()
        app.add_routes([web.get("/metrics", scrape), web.get("/metrics/", scrape)])
        return app


class _Gathered(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class RouteObserver:
    """One route's metrics, with their labels looked up ahead of time."""

    def __init__(self, metrics: Metrics, route: str) -> None:
        self._metrics = metrics
        self._route = route
        self._succeeded = metrics.requests.labels(route, "200")
        self._stages = metrics.stages.series
        self._tokens = [metrics.tokens.labels(kind) for kind in ("prompt", "cached", "completion")]
        self._first_token = metrics.first_token.series[route]

    def finished(self, status: int) -> None:
        if status == 200:
            self._succeeded.inc()
        else:
            self._metrics.requests.labels(self._route, str(status)).inc()

    def stage(self, stage: Stage, seconds: float) -> None:
        self._stages[stage].observe(seconds)

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def tokens(self, prompt: int, cached: int, completion: int) -> None:
        for counter, count in zip(self._tokens, (prompt, cached, completion), strict=True):
            if count:
                counter.inc(count)

    def retried(self, *, resumed: bool) -> None:
        self._metrics.retries.labels("resume" if resumed else "restart").inc()

    def mismatch(self, output: str) -> None:
        self._metrics.mismatches.labels(output).inc()


class _FleetCollector(Collector):
    """Reads the workers at each scrape, so that a removed one leaves no series behind."""

    def __init__(self, fleet: Registry) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        labels = ["worker", "worker_type"]
        healthy = GaugeMetricFamily("tokenway_worker_healthy", "1 if routable.", labels=labels)
        load = GaugeMetricFamily("tokenway_worker_load", "Requests in flight.", labels=labels)
        for member in self._fleet.members:
            worker = member.worker
            healthy.add_metric([worker.url, worker.role], worker.healthy)
            load.add_metric([worker.url, worker.role], member.load)
        yield healthy
        yield load
        yield GaugeMetricFamily(
            "tokenway_tasks", "Tasks on the event loop.", len(asyncio.all_tasks())
        )
