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

from tokenway.api.access import warn_of_access
from tokenway.api.exchanges import OpenExchanges
from tokenway.api.handlers import Handlers
from tokenway.api.http.listening import listen, log_ports
from tokenway.api.http.routes import make_app
from tokenway.config import RouterConfig
from tokenway.config.sources.rereading import ConfigFile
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
from tokenway.peers.tenant_limits import SharedLimits
from tokenway.server.lifecycle import Router, Service, catch_signals, serve_until_signalled
from tokenway.server.live_settings import LiveSettings
from tokenway.server.policies import make_selector
from tokenway.server.processes.metrics import report_to_parent
from tokenway.server.processes.supervisor import open_processes
from tokenway.server.reloading import Reloader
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
    live: LiveSettings


def run_router(config: RouterConfig, file: ConfigFile | None = None) -> None:
    """Block until SIGINT or SIGTERM."""

    async def serve() -> None:
        with catch_signals() as signals:
            async with open_service(config, file) as router:
                await serve_until_signalled(router, signals, config)

    set_up_process(config)
    uvloop.run(serve())


def open_service(
    config: RouterConfig, file: ConfigFile | None
) -> AbstractAsyncContextManager[Service]:
    return open_processes(config, file) if config.processes > 1 else open_router(config, file)


@asynccontextmanager
async def open_router(
    config: RouterConfig, file: ConfigFile | None = None, parent: FromParent | None = None
) -> AsyncIterator[Router]:
    """Serves in this process. It has a `parent` if it is one of several."""
    if parent:  # It has checked the files, which may have turned bad since.
        reloader, live = None, parent.live
    else:
        config.check()
        reloader = Reloader(config, file)
        live = reloader.live
    selector, tenants, limits = make_selector(config), live.tenants, config.client_limits()
    warn_of_access(config, tenants)
    async with AsyncExitStack() as stack:
        peers = parent.peers if parent else await stack.enter_async_context(open_peers(config))
        shared_by = peers.bus.router if parent else None
        store = await stack.enter_async_context(open_store(config, shared_by))
        is_linked = bool(peers.bus.links)
        if is_linked:
            selector = with_publisher(selector, peers.bus)
        registry = Registry(config, live.worker_tls, await recall_names(peers))
        await stack.enter_async_context(registry)
        registry_sync = RegistrySync(registry, peers)
        stack.enter_context(live.applied_to(registry, registry_sync))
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
        metrics.collectors.register(live)
        if reloader:
            metrics.collectors.register(reloader.failures)
            stack.callback(asyncio.create_task(reloader.run()).cancel)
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
            shared_limits = SharedLimits(peers, pipeline.traffic.limits, lambda: tenants.known)
            stack.callback(asyncio.create_task(shared_limits.hold_rounds()).cancel)
            await shared_limits.catch_up()
        sockets = parent.sockets if parent else ()
        tls = live.server_tls.context if live.server_tls else None
        listener = await stack.enter_async_context(
            listen(app, config.host, config.port, "--port", tls, sockets, limits)
        )
        grpc_port = config.grpc_port
        if grpc_port is not None:
            from tokenway.api.grpc.server import listen_grpc

            door = listen_grpc(config, handlers, grpc_port, live.server_tls, shared=bool(parent))
            grpc_port = await stack.enter_async_context(door)
        if not parent:
            log_ports(listener.url, grpc_port)
        reload = reloader.reload if reloader else lambda: None
        router = Router(listener, grpc_port, metrics_url, registry, pipeline, exchanges, reload)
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
