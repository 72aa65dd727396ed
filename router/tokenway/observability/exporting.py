"""Sends spans to an OTLP collector. OpenTelemetry is imported only when tracing is on."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from threading import Thread

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.observability.metrics import Metrics
from tokenway.observability.observer import RouteObserver

# Makes the observer of one request, from its route, tenant, id and headers.
Tracing = Callable[[str, str, str, Mapping[str, str]], RouteObserver]

_LAST_EXPORT_SECONDS = 5
_QUEUED_SPANS = 16384


@asynccontextmanager
async def open_tracing(config: RouterConfig, metrics: Metrics) -> AsyncIterator[Tracing | None]:
    if not config.enable_trace:
        yield None
        return
    try:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        from tokenway.observability.traces import TracedRequest
    except ImportError:
        advice = 'the `tracing` extra: pip install ".[tracing]"'
        raise ConfigError(f"--enable-trace needs {advice}") from None
    # Not the global provider: a trainer that runs the router in its process has its own.
    resource = Resource.create({SERVICE_NAME: "tokenway"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = OTLPSpanExporter(config.collector_url())
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=_QUEUED_SPANS))
    try:
        yield partial(TracedRequest, provider.get_tracer("tokenway"), metrics)
    finally:
        # A daemon, so that a collector which is down cannot hold up the router's exit.
        flushing = Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _LAST_EXPORT_SECONDS)
