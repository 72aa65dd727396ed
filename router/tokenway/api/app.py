"""The table of routes, by the key that each needs."""

from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.api.access import guarded
from tokenway.api.controls import ControlRoutes
from tokenway.api.exchanges import OpenExchanges
from tokenway.api.http_client import HttpClient
from tokenway.api.inference import InferenceRoute
from tokenway.api.listening import SHORTCUTS
from tokenway.api.responses import error_bodies
from tokenway.api.status import StatusRoutes
from tokenway.api.tokens import local_first
from tokenway.api.wire import Outbox
from tokenway.api.workers import WorkerRoutes
from tokenway.config import RouterConfig
from tokenway.fleet.registry import Registry
from tokenway.observability.exporting import Tracing
from tokenway.observability.metrics import Metrics
from tokenway.status_page import StatusPage
from tokenway_pipeline.preparation.prepared import Route
from tokenway_pipeline.run import Pipeline

Routes = list[tuple[str, str, Handler]]


def make_app(
    config: RouterConfig,
    pipeline: Pipeline,
    registry: Registry,
    metrics: Metrics,
    exchanges: OpenExchanges,
    tracing: Tracing | None,
) -> web.Application:
    status = StatusRoutes(registry, exchanges)
    workers = WorkerRoutes(registry, config.worker_startup_timeout_secs)
    controls = ControlRoutes(registry, pipeline)
    page = StatusPage(config, registry, metrics)
    inference = {r: InferenceRoute(r, pipeline, metrics, exchanges, tracing) for r in Route}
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
    keyed = [
        (probes, None),
        (serving, config.api_key),
        (admin, config.admin_api_key or config.api_key),
    ]
    app = web.Application(client_max_size=config.max_payload_size, middlewares=[error_bodies])
    # A base URL that ends in a slash gives `//generate`; a careless path gives `/generate/`.
    app.add_routes(
        web.route(method, spelling, guarded(handler, key))
        for routes, key in keyed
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
    return app


def _http(route: InferenceRoute) -> Handler:
    outbox = Outbox()

    async def handle(request: web.Request) -> web.StreamResponse:
        return await route.answer(HttpClient(request, outbox))

    return handle
