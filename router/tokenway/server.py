"""Puts the router together, and runs it until it is told to stop."""

import asyncio
import gc
import logging
import os
import resource
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

import uvloop

from tokenway.api.access import warn_if_exposed
from tokenway.api.app import HANDLERS, make_app
from tokenway.api.exchanges import OpenExchanges
from tokenway.api.listening import Listener, listen
from tokenway.config import DEFAULT_PROMETHEUS_PORT, RouterConfig
from tokenway.discovery import discover_workers
from tokenway.fleet.registry import Registry
from tokenway.fleet.reports import follow_reports
from tokenway.observability.exporting import open_tracing
from tokenway.observability.logs import configure_logging
from tokenway.observability.metrics import Metrics
from tokenway.options import ConfigError
from tokenway.policies import make_selector
from tokenway_pipeline.admission import Admission
from tokenway_pipeline.dispatch.retrying import Retries
from tokenway_pipeline.run import Pipeline
from tokenway_pipeline.traffic import Traffic

logger = logging.getLogger(__name__)


# At the end of the grace period, and after Ctrl-C, for the aborted requests' last words.
_FAREWELL_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Router:
    listener: Listener
    grpc_port: int | None
    metrics_url: str | None
    registry: Registry
    pipeline: Pipeline
    exchanges: OpenExchanges

    @property
    def url(self) -> str:
        return self.listener.url

    async def drain(self, seconds: float | None) -> None:
        """Take no new request, and give the open ones this long to finish."""
        self.exchanges.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.exchanges.until_closed()
                await self.listener.until_flushed()


def run_router(config: RouterConfig) -> None:
    """Block until SIGINT or SIGTERM."""

    async def serve() -> None:
        with stop_signals() as signals:
            async with open_router(config) as router:
                await serve_until_signalled(router, signals, config)

    set_up_process(config)
    uvloop.run(serve())


def set_up_process(config: RouterConfig) -> None:
    configure_logging(config.log_level, as_json=config.log_json)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Each request takes a descriptor, or three on a pair of HTTP workers.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 2**20, most))
    # Requests make many short-lived containers and few cycles, so collect rarely.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@contextmanager
def stop_signals() -> Iterator[asyncio.Queue[int]]:
    loop, received = asyncio.get_running_loop(), asyncio.Queue[int]()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    for number in signals:
        loop.add_signal_handler(number, received.put_nowait, number)
    try:
        yield received
    finally:
        for number in signals:
            loop.remove_signal_handler(number)


async def serve_until_signalled(
    router: Router, signals: asyncio.Queue[int], config: RouterConfig
) -> None:
    """SIGTERM lets open requests finish. Ctrl-C, or a second signal, aborts them at once."""
    if await signals.get() == signal.SIGTERM:
        logger.info("finishing %d open requests", len(router.exchanges.clients))
        draining = asyncio.create_task(router.drain(config.shutdown_grace_period_secs or None))
        impatience = asyncio.create_task(signals.get())
        await asyncio.wait([draining, impatience], return_when=asyncio.FIRST_COMPLETED)
        draining.cancel()
        impatience.cancel()
    router.pipeline.traffic.abort_all()
    await router.drain(_FAREWELL_SECONDS)


@asynccontextmanager
async def open_router(config: RouterConfig) -> AsyncIterator[Router]:
    config.check()
    selector, tls = make_selector(config), config.server_tls()
    warn_if_exposed(config)
    async with AsyncExitStack() as stack:
        registry = await stack.enter_async_context(Registry(config))
        await stack.enter_async_context(follow_reports(registry, selector, config))
        await stack.enter_async_context(discover_workers(registry, config))
        pipeline = Pipeline(
            fleet=registry,
            selector=selector,
            traffic=Traffic(),
            admission=Admission(config.admission_settings()),
            retries=Retries(config.retry_settings()),
            time_limits=config.time_limits(),
            strict_outputs=config.strict_outputs,
        )
        metrics, exchanges = Metrics(registry, pipeline), OpenExchanges()
        stack.callback(asyncio.create_task(metrics.watch_event_loop()).cancel)
        tracing = await stack.enter_async_context(open_tracing(config, metrics))
        if config.sse_keepalive_secs:
            stack.callback(
                asyncio.create_task(exchanges.keep_alive(config.sse_keepalive_secs)).cancel
            )
        metrics_url = await _serve_metrics(config, metrics, stack)
        app = make_app(config, pipeline, registry, metrics, exchanges, tracing)
        listener = await stack.enter_async_context(
            listen(app, config.host, config.port, "--port", tls)
        )
        grpc_port = config.grpc_port
        if grpc_port is not None:
            from tokenway.api.grpc_door.server import listen_grpc

            door = listen_grpc(config, app[HANDLERS], grpc_port)
            grpc_port = await stack.enter_async_context(door)
            logger.info("serving gRPC on port %d", grpc_port)
        logger.info("listening on %s", listener.url)
        yield Router(listener, grpc_port, metrics_url, registry, pipeline, exchanges)


async def _serve_metrics(
    config: RouterConfig, metrics: Metrics, stack: AsyncExitStack
) -> str | None:
    port = DEFAULT_PROMETHEUS_PORT if config.prometheus_port is None else config.prometheus_port
    try:
        site = listen(metrics.app(), config.prometheus_host, port, "--prometheus-port")
        return (await stack.enter_async_context(site)).url + "/metrics"
    except ConfigError as error:
        if config.prometheus_port is not None:
            raise
        logger.warning("serving no metrics: %s", error)
        return None
