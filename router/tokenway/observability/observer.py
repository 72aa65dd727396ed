"""Turns what the pipeline reports into metrics."""

from tokenway.observability.metrics import Metrics
from tokenway_pipeline.base.tenants import DEFAULT_TENANT
from tokenway_pipeline.ports.observer import Stage, Stopwatch, Wait


class RouteObserver:
    """One tenant's metrics on one route, with their labels looked up ahead of time."""

    trace_id: str | None = None

    def __init__(self, metrics: Metrics, route: str, tenant: str) -> None:
        self._metrics = metrics
        self._route, self._tenant = route, tenant
        self._requests = metrics.requests.counts
        self._requests.setdefault((route, 200, tenant), 0)
        self._tokens = metrics.tokens.counts
        self._stages = metrics.stages.series
        self._duration = metrics.duration.series[route]
        self._first_token = metrics.first_token.series[route, tenant]

    def finished(self, status: int, seconds: float) -> None:
        self._requests[self._route, status, self._tenant] += 1
        self._duration.observe(seconds)

    def refused(self, reason: str | None) -> None:
        self._metrics.refusals.counts[self._tenant, reason] += 1

    def begin_attempt(self) -> Stopwatch:
        return Stopwatch(self)

    def stage(self, stage: Stage, seconds: float) -> None:
        self._stages[stage].observe(seconds)

    def waited(self, reason: Wait, seconds: float) -> None:
        self._metrics.waits.series[reason].observe(seconds)

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def between_tokens(self, seconds: float) -> None:
        self._metrics.between_tokens.series[self._route].observe(seconds)

    def tokens(self, model: str, prompt: int, cached: int, completion: int) -> None:
        tokens, tenant = self._tokens, self._tenant
        tokens["prompt", model, tenant] += prompt
        tokens["cached", model, tenant] += cached
        tokens["completion", model, tenant] += completion

    def retried(self, *, resumed: bool) -> None:
        self._metrics.retries.counts["resume" if resumed else "restart"] += 1

    def mismatch(self, output: str) -> None:
        self._metrics.mismatches.counts[output] += 1


class RouteObservers(dict[str, RouteObserver]):
    """By tenant. Any but the default one has series only for the routes that it has used."""

    def __init__(self, metrics: Metrics, route: str) -> None:
        self._metrics, self._route = metrics, route
        self.__missing__(DEFAULT_TENANT.name)

    def __missing__(self, tenant: str) -> RouteObserver:
        observer = self[tenant] = RouteObserver(self._metrics, self._route, tenant)
        return observer
