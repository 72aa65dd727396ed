"""The table of routes, by the key that each needs."""

from dataclasses import dataclass
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.api.access import guarded
from tokenway.api.controls import ControlRoutes
from tokenway.api.exchanges import OpenExchanges
from tokenway.api.http_client import HttpClient
from tokenway.api.inference import InferenceRoute
from tokenway.api.listening import SHORTCUTS
from tokenway.api.outages import warning_if_cut_off
from tokenway.api.responses import error_bodies, json_response
from tokenway.api.status import StatusRoutes
from tokenway.api.tokens import local_first
from tokenway.api.wire import Outbox
from tokenway.api.workers import WorkerRoutes
from tokenway.config import RouterConfig
from tokenway.fleet.registry import Registry
from tokenway.observability.exporting import Tracing
from tokenway.observability.metrics import Metrics
from tokenway.sharing.roster import Roster
from tokenway.status_page import StatusPage
from tokenway_pipeline.preparation.prepared import Route
from tokenway_pipeline.run import Pipeline

Routes = list[tuple[str, str, Handler]]


@dataclass(frozen=True, slots=True)
class Handlers:
    """What the gRPC door shares with the routes."""

    inference: dict[Route, InferenceRoute]
    controls: ControlRoutes
    status: StatusRoutes


HANDLERS = web.AppKey("handlers", Handlers)


def make_app(
    config: RouterConfig,
    pipeline: Pipeline,
    registry: Registry,
    metrics: Metrics,
    exchanges: OpenExchanges,
    tracing: Tracing | None,
    roster: Roster,
) -> web.Application:
    status = StatusRoutes(registry, exchanges, roster.peers)
    workers = WorkerRoutes(registry, roster, config.worker_startup_timeout_secs)
    controls = ControlRoutes(registry, pipeline, roster.peers)
    page = StatusPage(config, registry, metrics)
    inference = {r: InferenceRoute(r, pipeline, metrics, exchanges, tracing) for r in Route}

    async def openapi(_: web.Request) -> web.Response:
        from tokenway.api.openapi import describe

        listed = [(m, path, group, bool(key)) for group, rows, key in keyed for m, path, _ in rows]
        return json_response(describe((("GET", "/", "probes", False), *listed)))

    probes: Routes = [
        ("GET", "/health", status.alive),
        ("GET", "/liveness", status.alive),
        ("GET", "/readiness", status.readiness),
    ]
    serving: Routes = [
        *(("POST", r.value, local_first(r, registry, _http(run))) for r, run in inference.items()),
        ("GET", "/v1/models", status.models),
        ("GET", "/v1/models/{name:.+}", status.model),
        ("GET", "/get_model_info", status.model_info),
        ("GET", "/model_info", status.model_info),
        ("GET", "/openapi.json", openapi),
    ]
    admin: Routes = [
        ("GET", "/status", page.figures),
        ("GET", "/workers", workers.list),
        ("POST", "/workers", workers.add),
        ("GET", "/workers/{id:.+}", workers.get),
        ("DELETE", "/workers/{id:.+}", workers.delete),
        ("GET", "/list_workers", workers.list_urls),
        ("POST", "/add_worker", workers.add),
        ("POST", "/remove_worker", workers.delete_by_url),
        ("POST", "/abort_request", controls.abort),
        ("POST", "/pause_generation", controls.pause),
        ("POST", "/continue_generation", controls.resume),
        ("POST", "/flush_cache", controls.flush_cache),
        ("GET", "/flush_cache", controls.flush_cache),
        ("GET", "/get_loads", controls.loads),
        ("GET", "/engine_metrics", controls.engine_metrics),
    ]
    if config.state_url:
        admin = [
            (
                method,
                path,
                handler if method == "GET" else warning_if_cut_off(handler, roster.peers),
            )
            for method, path, handler in admin
        ]
    keyed = [
        ("probes", probes, None),
        ("serving", serving, config.api_key),
        ("admin", admin, config.admin_api_key or config.api_key),
    ]
    app = web.Application(client_max_size=config.max_payload_size, middlewares=[error_bodies])
    # A base URL that ends in a slash gives `//generate`; a careless path gives `/generate/`.
    app.add_routes(
        web.route(method, spelling, guarded(handler, key))
        for _, routes, key in keyed
        for method, path, handler in routes
        for spelling in (path, path + "/", "/" + path)
    )
    app.router.add_get("/", page.page)
    shortcuts: dict[str, Handler] = {
        path: partial(error_bodies, handler=guarded(handler, config.api_key))
        for _, path, handler in serving
        if path in inference
    }
    app[SHORTCUTS] = shortcuts
    app[HANDLERS] = Handlers(inference, controls, status)
    return app


def _http(route: InferenceRoute) -> Handler:
    outbox = Outbox()

    async def handle(request: web.Request) -> web.StreamResponse:
        return await route.answer(HttpClient(request, outbox))

    return handle
