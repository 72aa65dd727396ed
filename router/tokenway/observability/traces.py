"""OpenTelemetry spans for a request, its attempts and their stages. Needs the `tracing` extra."""

from collections.abc import Mapping
from time import time_ns

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenway.observability.metrics import Metrics
from tokenway.observability.observer import RouteObserver
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.trace_context import read_trace_context
from tokenway_pipeline.ports.observer import Stage, Stopwatch, Wait
from tokenway_pipeline.selection.placement import Placement

_PROPAGATOR = TraceContextTextMapPropagator()
_NEXT_STAGE: dict[Stage, Stage] = {"selection": "building", "building": "dispatch"}


class TracedRequest(RouteObserver):
    """Spans hold numbers, ids and worker URLs. A message could quote the prompt."""

    def __init__(
        self,
        tracer: Tracer,
        metrics: Metrics,
        route: str,
        tenant: str,
        request_id: str,
        headers: Mapping[str, str],
    ) -> None:
        super().__init__(metrics, route, tenant)
        self._tracer = tracer
        parent = _PROPAGATOR.extract(dict(read_trace_context(headers)), Context())
        attributes = {
            "http.route": route,
            "tokenway.request_id": request_id,
            "tokenway.tenant": tenant,
        }
        self._span = tracer.start_span(route, parent, SpanKind.SERVER, attributes)
        self._context = set_span_in_context(self._span)
        self._attempts: list[_TracedAttempt] = []
        self.trace_id = f"{self._span.get_span_context().trace_id:032x}"

    def finished(self, status: int, seconds: float) -> None:
        super().finished(status, seconds)
        while self._attempts:
            self._attempts.pop().close()
        self._span.set_attribute("http.response.status_code", status)
        if status >= 500:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()

    def begin_attempt(self) -> Stopwatch:
        span = self._tracer.start_span("attempt", self._context, SpanKind.CLIENT)
        self._attempts.append(_TracedAttempt(self, self._tracer, span))
        return self._attempts[-1]

    def stage(self, stage: Stage, seconds: float) -> None:
        super().stage(stage, seconds)
        if stage == "preparation":
            _add_past_span(self._tracer, stage, self._context, seconds)

    def waited(self, reason: Wait, seconds: float) -> None:
        super().waited(reason, seconds)
        if reason == "queued":
            _add_past_span(self._tracer, "queue", self._context, seconds)

    def first_token(self, seconds: float) -> None:
        super().first_token(seconds)
        self._span.add_event("first token")

    def retried(self, *, resumed: bool) -> None:
        super().retried(resumed=resumed)
        self._span.add_event("resume" if resumed else "restart")

    def mismatch(self, output: str) -> None:
        super().mismatch(output)
        self._span.add_event("mismatch", {"tokenway.output": output})


class _TracedAttempt(Stopwatch):
    __slots__ = ("_context", "_span", "_stage", "_tracer")

    def __init__(self, observer: RouteObserver, tracer: Tracer, span: Span) -> None:
        super().__init__(observer)
        self._tracer, self._span = tracer, span
        self._context = set_span_in_context(span)
        self._stage = tracer.start_span("selection", self._context)
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, self._context)
        self.trace = tuple(headers.items())

    def lap(self, stage: Stage) -> None:
        super().lap(stage)
        self._stage.end()
        if stage in _NEXT_STAGE:
            self._stage = self._tracer.start_span(_NEXT_STAGE[stage], self._context)

    def lap_selection(self, placement: Placement) -> None:
        self._span.set_attribute("tokenway.workers", [worker.url for worker in placement.workers])
        self._stage.set_attribute("tokenway.held_seconds", placement.held_seconds)
        super().lap_selection(placement)

    def lap_dispatch(self, processing_seconds: float, error: WorkerError | None = None) -> None:
        # Processing comes in slices, one for each token. Its span is as long as their sum.
        _add_past_span(self._tracer, "processing", self._context, processing_seconds)
        super().lap_dispatch(processing_seconds)
        if error is not None:
            self._span.set_status(StatusCode.ERROR, f"status {error.status}")
        self._span.end()

    def close(self) -> None:
        """A hang-up, or an error that is not a worker's, leaves these open."""
        for span in (self._stage, self._span):
            if span.is_recording():
                span.end()


def _add_past_span(tracer: Tracer, name: str, parent: Context, seconds: float) -> None:
    now = time_ns()
    tracer.start_span(name, parent, start_time=now - int(seconds * 1e9)).end(now)
