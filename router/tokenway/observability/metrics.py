"""Prometheus metrics. No label holds text from a client."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import product
from time import perf_counter

from prometheus_client import CollectorRegistry, Metric, ProcessCollector

from tokenway.fleet.registry import Registry
from tokenway.observability.collectors import (
    Counter,
    Histogram,
    TenantReadings,
    TrafficReadings,
    WorkerReadings,
)
from tokenway_pipeline.base.tenants import DEFAULT_TENANT
from tokenway_pipeline.run import Pipeline
from tokenway_pipeline.sessions.records import Reason

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_STAGE_BUCKETS = (0.00005, 0.0002, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600)
_GAP_BUCKETS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5)
_LAG_PROBE_SECONDS = 0.25
_TOKEN_KINDS = ("prompt", "cached", "completion")
_REFUSALS = ("max_concurrent_requests", "tokens_per_minute", "overloaded")


class Metrics:
    def __init__(
        self, fleet: Registry, pipeline: Pipeline, tenants: Callable[[], Iterable[str]]
    ) -> None:
        self._fleet, self._tenants = fleet, tenants
        self._traffic = pipeline.traffic
        self.of_all_processes: Callable[[], Awaitable[list[Metric]]] | None = None
        self.requests = Counter(
            "tokenway_requests",
            "Finished requests. A broken stream has its error's status; a hang-up has 499.",
            "route",
            "status",
            "tenant",
        )
        self.refusals = Counter(
            "tokenway_refusals",
            "The router's own 429s, by the limit that was reached.",
            "tenant",
            "reason",
        )
        self.tokens = Counter(
            "tokenway_tokens", "Tokens of each engine request.", "kind", "model", "tenant"
        )
        self.mismatches = Counter(
            "tokenway_output_mismatches",
            "Outputs that disagreed with themselves or with the request.",
            "output",
            known=("output_ids",),
        )
        self.retries = Counter(
            "tokenway_retries",
            "Moves to another worker: a resume goes on from the tokens so far, a restart does not.",
            "kind",
            known=("resume", "restart"),
        )
        self.session_roots = Counter(
            "tokenway_session_roots",
            "Turns of RL sessions that began a trajectory, by why they continued none.",
            "reason",
            known=[reason.value for reason in Reason],
        )
        self.duration = Histogram(
            "tokenway_request_duration_seconds",
            "From a request's arrival to its end.",
            "route",
            bounds=_LATENCY_BUCKETS,
        )
        self.first_token = Histogram(
            "tokenway_time_to_first_token_seconds",
            "From a request's arrival to its first token from a worker.",
            "route",
            "tenant",
            bounds=_LATENCY_BUCKETS,
        )
        self.between_tokens = Histogram(
            "tokenway_time_between_tokens_seconds",
            "Each engine request's mean time from one token to the next.",
            "route",
            bounds=_GAP_BUCKETS,
        )
        self.stages = Histogram(
            "tokenway_stage_seconds",
            "Time in each stage. Dispatch is the wait for the worker.",
            "stage",
            bounds=_STAGE_BUCKETS,
        )
        self.waits = Histogram(
            "tokenway_wait_seconds",
            "How long those requests waited that were queued or held.",
            "reason",
            bounds=_LATENCY_BUCKETS,
        )
        self._lag = Histogram(
            "tokenway_event_loop_lag_seconds", "How late a timer fires.", bounds=_GAP_BUCKETS
        )
        registry = self.collectors = CollectorRegistry()
        ProcessCollector(registry=registry)
        own = [value for value in vars(self).values() if isinstance(value, Counter | Histogram)]
        by_tenant = TenantReadings(pipeline.traffic, tenants)
        for collector in (*own, WorkerReadings(fleet), TrafficReadings(pipeline), by_tenant):
            registry.register(collector)

    async def gather(self) -> list[Metric]:
        """All that `/metrics` and the status page show."""
        return await self.of_all_processes() if self.of_all_processes else self.collect()

    def collect(self) -> list[Metric]:
        """This process's own."""
        for ticket in self._traffic.tickets:
            ticket.usage.catch_up()
        # Prometheus does not see a rise in the first value of a series.
        for refusal in product(self._tenants(), _REFUSALS):
            self.refusals.counts[refusal] += 0
        for tokens in product(_TOKEN_KINDS, self._fleet.pools, [DEFAULT_TENANT.name]):
            self.tokens.counts[tokens] += 0
        return list(self.collectors.collect())

    async def watch_event_loop(self) -> None:
        lag = self._lag.series[()]
        while True:
            due = perf_counter() + _LAG_PROBE_SECONDS
            await asyncio.sleep(_LAG_PROBE_SECONDS)
            lag.observe(max(0.0, perf_counter() - due))
