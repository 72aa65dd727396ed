"""Puts the router together, and runs it until it is told to stop."""

import asyncio
import gc
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

import uvloop

from tokenway.api.app import make_app
from tokenway.api.listening import listen
from tokenway.config import DEFAULT_PROMETHEUS_PORT, RouterConfig
from tokenway.fleet.registry import Registry
from tokenway.observability.logs import configure_logging
from tokenway.observability.metrics import Metrics
from tokenway.options import ConfigError
from tokenway_pipeline.run import Pipeline
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.selection.policies import POLICIES

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Router:
    url: str
    metrics_url: str | None
    registry: Registry


def run_router(config: RouterConfig) -> None:
    """Block until SIGINT or SIGTERM."""

    async def serve() -> None:
        with stop_signals() as stop:
            async with open_router(config):
                await stop.wait()

    set_up_process(config)
    uvloop.run(serve())


def set_up_process(config: RouterConfig) -> None:
    configure_logging(config.log_level)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Requests make many short-lived containers and few cycles, so collect rarely.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@contextmanager
def stop_signals() -> Iterator[asyncio.Event]:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    for number in signals:
        loop.add_signal_handler(number, stop.set)
    try:
        yield stop
    finally:
        for number in signals:
            loop.remove_signal_handler(number)


@asynccontextmanager
async def open_router(config: RouterConfig) -> AsyncIterator[Router]:
    config.check()
    if config.policy not in POLICIES:
        raise ConfigError(f"--policy: {config.policy!r} is not one of {', '.join(POLICIES)}")
    async with AsyncExitStack() as stack:
        registry = await stack.enter_async_context(Registry(config))
        metrics = Metrics(registry)
        pipeline = Pipeline(registry, Selector(POLICIES[config.policy]()))
        app = make_app(config, pipeline, registry, metrics)
        url = await stack.enter_async_context(listen(app, config.host, config.port, "--port"))
        metrics_url = await _serve_metrics(config, metrics, stack)
        logger.info("listening on %s", url)
        yield Router(url, metrics_url, registry)


async def _serve_metrics(
    config: RouterConfig, metrics: Metrics, stack: AsyncExitStack
) -> str | None:
    port = DEFAULT_PROMETHEUS_PORT if config.prometheus_port is None else config.prometheus_port
    try:
        site = listen(metrics.app(), config.prometheus_host, port, "--prometheus-port")
        return await stack.enter_async_context(site) + "/metrics"
    except ConfigError as error:
        if config.prometheus_port is not None:
            raise
        logger.warning("serving no metrics: %s", error)
        return None
