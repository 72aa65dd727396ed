"""Puts the router together, and runs it until it is told to stop."""

import asyncio
import gc
import logging
import os
import resource
from collections.abc import AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    suppress,
)
from dataclasses import dataclass

import uvloop

from tokenway.api.access import warn_if_exposed
from tokenway.api.app import HANDLERS, make_app
from tokenway.api.exchanges import OpenExchanges
from tokenway.api.listening import Listener, listen, log_ports
from tokenway.config import RouterConfig
from tokenway.discovery import discover_workers
from tokenway.fleet.registry import Registry
from tokenway.fleet.reports import follow_reports
from tokenway.observability.exporting import open_tracing
from tokenway.observability.logs import configure_logging
from tokenway.observability.metrics import Metrics
from tokenway.observability.scraping import serve_metrics
from tokenway.policies import make_selector
from tokenway.processes.metrics import report_to_parent
from tokenway.processes.seat import Seat
from tokenway.processes.supervisor import open_processes
from tokenway.sharing.announcing import AnnouncingSelector
from tokenway.sharing.catching_up import CatchingUp
from tokenway.sharing.hearing import Hearing
from tokenway.sharing.peers import open_peers
from tokenway.sharing.roster import Roster
from tokenway.stopping import Service, serve_until_signalled, stop_signals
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

    async def is_ready(self) -> bool:
        return self.registry.is_ready() and not self.exchanges.draining

    async def stop(self) -> None:
        self.pipeline.traffic.abort_all()
        await self.drain(_FAREWELL_SECONDS)

    async def drain(self, seconds: float | None) -> None:
        if not self.exchanges.draining:
            logger.info("finishing %d open requests", len(self.exchanges.clients))
        self.exchanges.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.exchanges.until_closed()
                await self.listener.until_flushed()


def run_router(config: RouterConfig) -> None:
    """Block until SIGINT or SIGTERM."""

    async def serve() -> None:
        with stop_signals() as signals:
            async with open_service(config) as router:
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


def open_service(config: RouterConfig) -> AbstractAsyncContextManager[Service]:
    return open_processes(config) if config.processes > 1 else open_router(config)


@asynccontextmanager
async def open_router(config: RouterConfig, seat: Seat | None = None) -> AsyncIterator[Router]:
    """Serves in this process. It has a `seat` if it is one of several."""
    config.check()
    selector, tls = make_selector(config), config.server_tls()
    warn_if_exposed(config)
    async with AsyncExitStack() as stack:
        peers = seat.peers if seat else await stack.enter_async_context(open_peers(config))
        if peers.mesh.links:
            selector = AnnouncingSelector(selector, peers.mesh)
        registry = await stack.enter_async_context(Registry(config))
        roster = Roster(registry, peers)
        await stack.enter_async_context(follow_reports(registry, selector, config))
        await stack.enter_async_context(discover_workers(registry, config))
        pipeline = Pipeline(
            fleet=registry,
            selector=selector,
            traffic=Traffic(),
            admission=seat.admission if seat else Admission(config.admission_settings()),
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
        if seat:
            report_to_parent(metrics, peers)
        metrics_url = None if seat else await serve_metrics(config, metrics.gather, peers, stack)
        app = make_app(config, pipeline, registry, metrics, exchanges, tracing, roster)
        if isinstance(selector, AnnouncingSelector):
            await CatchingUp(roster, Hearing(peers.mesh, registry, selector), selector).run()
        listener = await stack.enter_async_context(
            listen(app, config.host, config.port, "--port", tls, seat.sockets if seat else ())
        )
        grpc_port = config.grpc_port
        if grpc_port is not None:
            from tokenway.api.grpc_door.server import listen_grpc

            door = listen_grpc(config, app[HANDLERS], grpc_port, shared=bool(seat))
            grpc_port = await stack.enter_async_context(door)
        if not seat:
            log_ports(listener.url, grpc_port)
        router = Router(listener, grpc_port, metrics_url, registry, pipeline, exchanges)
        peers.questions.answer("ready", router.is_ready)
        yield router
