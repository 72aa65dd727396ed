"""Puts the router together, and runs it until it is told to stop."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from dataclasses import dataclass

import uvloop

from tokenway.api.access import Tenants, warn_of_access
from tokenway.api.exchanges import OpenExchanges
from tokenway.api.handlers import Handlers
from tokenway.api.http.listening import listen, log_ports
from tokenway.api.http.routes import make_app
from tokenway.config import RouterConfig
from tokenway.fleet.discovery import discover_workers
from tokenway.fleet.registry import Registry
from tokenway.fleet.reports import follow_reports
from tokenway.observability.exporting import open_tracing
from tokenway.observability.metrics import Metrics
from tokenway.peers import Peers, open_peers
from tokenway.peers.catch_up import CatchUp
from tokenway.peers.messages import Method
from tokenway.peers.names import recall_names
from tokenway.peers.publisher import with_publisher
from tokenway.peers.registry_sync import RegistrySync
from tokenway.peers.subscriber import PlacementSubscriber
from tokenway.server.lifecycle import Router, Service, serve_until_signalled, stop_signals
from tokenway.server.policies import make_selector
from tokenway.server.processes.metrics import report_to_parent
from tokenway.server.processes.supervisor import open_processes
from tokenway.server.scraping import serve_metrics
from tokenway.server.tuning import keep_heap, set_up_process
from tokenway.store import open_store
from tokenway_pipeline.dispatch.retrying import Retries
from tokenway_pipeline.run import Pipeline
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.traffic import Traffic
from tokenway_pipeline.traffic.admission import Admission, AdmissionCounter


@dataclass(frozen=True, slots=True)
class FromParent:
    """What one of several processes gets from its parent, and a lone one makes for itself."""

    peers: Peers
    sockets: list[socket.socket]
    counter: AdmissionCounter


def run_router(config: RouterConfig) -> None:
    """Block until SIGINT or SIGTERM."""

    async def serve() -> None:
        with stop_signals() as signals:
            async with open_service(config) as router:
                await serve_until_signalled(router, signals, config)

    set_up_process(config)
    uvloop.run(serve())


def open_service(config: RouterConfig) -> AbstractAsyncContextManager[Service]:
    return open_processes(config) if config.processes > 1 else open_router(config)


@asynccontextmanager
async def open_router(
    config: RouterConfig, parent: FromParent | None = None
) -> AsyncIterator[Router]:
    """Serves in this process. It has a `parent` if it is one of several."""
    config.check()
    selector, tls, limits = make_selector(config), config.server_tls(), config.client_limits()
    tenants = Tenants(config)
    warn_of_access(config, tenants)
    async with AsyncExitStack() as stack:
        peers = parent.peers if parent else await stack.enter_async_context(open_peers(config))
        shared_by = peers.bus.router if parent else None
        store = await stack.enter_async_context(open_store(config, shared_by))
        is_linked = bool(peers.bus.links)
        if is_linked:
            selector = with_publisher(selector, peers.bus)
        registry = await stack.enter_async_context(Registry(config, await recall_names(peers)))
        registry_sync = RegistrySync(registry, peers)
        await stack.enter_async_context(follow_reports(registry, selector, config))
        await stack.enter_async_context(discover_workers(registry, config))
        pipeline = _make_pipeline(config, registry, selector, parent)
        metrics = Metrics(registry, pipeline, lambda: tenants.known)
        exchanges = OpenExchanges(limits)
        stack.callback(asyncio.create_task(exchanges.watch_uploads()).cancel)
        stack.callback(asyncio.create_task(keep_heap(lambda: exchanges.clients)).cancel)
        stack.callback(asyncio.create_task(metrics.watch_event_loop()).cancel)
        tracing = await stack.enter_async_context(open_tracing(config, metrics))
        if config.sse_keepalive_secs:
            stack.callback(
                asyncio.create_task(exchanges.keep_alive(config.sse_keepalive_secs)).cancel
            )
        if parent:
            report_to_parent(metrics, peers)
        metrics_url = None if parent else await serve_metrics(config, metrics.gather, peers, stack)
        handlers = Handlers(
            config, pipeline, registry_sync, registry, metrics, exchanges, tracing, store, tenants
        )
        app = make_app(config, handlers)
        if is_linked:
            subscriber = PlacementSubscriber(peers.bus, registry, selector)
            await CatchUp(registry_sync, subscriber, selector).run()
        sockets = parent.sockets if parent else ()
        listener = await stack.enter_async_context(
            listen(app, config.host, config.port, "--port", tls, sockets, limits)
        )
        grpc_port = config.grpc_port
        if grpc_port is not None:
            from tokenway.api.grpc.server import listen_grpc

            door = listen_grpc(config, handlers, grpc_port, shared=bool(parent))
            grpc_port = await stack.enter_async_context(door)
        if not parent:
            log_ports(listener.url, grpc_port)
        router = Router(listener, grpc_port, metrics_url, registry, pipeline, exchanges)
        peers.rpc.register(Method.IS_READY, router.is_ready)
        yield router


def _make_pipeline(
    config: RouterConfig, registry: Registry, selector: Selector, parent: FromParent | None
) -> Pipeline:
    admission = Admission(config.admission_settings(), parent.counter if parent else None)
    return Pipeline(
        fleet=registry,
        selector=selector,
        traffic=Traffic(admission, registry),
        retries=Retries(config.retry_settings(), registry, config.time_limits()),
        time_limits=config.time_limits(),
        strict_outputs=config.strict_outputs,
    )
