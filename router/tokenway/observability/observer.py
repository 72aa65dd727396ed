"""Turns what the pipeline reports into metrics."""

from tokenway.observability.metrics import Metrics
from tokenway_pipeline.ports.observer import Stage, Stopwatch, Wait


class RouteObserver:
    """One route's metrics, with their labels looked up ahead of time."""

    trace_id: str | None = None

    def __init__(self, metrics: Metrics, route: str) -> None:
        self._metrics = metrics
        self._route = name = route
        self._requests = metrics.requests.counts
        self._requests.setdefault((name, 200), 0)
        self._tokens = metrics.tokens.counts
        self._stages = metrics.stages.series
        self._duration = metrics.duration.series[name]
        self._first_token = metrics.first_token.series[name]

    def finished(self, status: int, seconds: float) -> None:
        self._requests[self._route, status] += 1
        self._duration.observe(seconds)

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
        tokens = self._tokens
        tokens["prompt"] += prompt
        tokens["cached"] += cached
        tokens["completion"] += completion

    def retried(self, *, resumed: bool) -> None:
        self._metrics.retries.counts["resume" if resumed else "restart"] += 1

    def mismatch(self, output: str) -> None:
        self._metrics.mismatches.counts[output] += 1
