"""The table of routes."""

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.api.inference import InferenceRoute
from tokenway.api.responses import error_bodies
from tokenway.api.status import StatusRoutes
from tokenway.config import RouterConfig
from tokenway.fleet.registry import Registry
from tokenway.observability.metrics import Metrics
from tokenway_pipeline.preparation.prepared import Route
from tokenway_pipeline.run import Pipeline


def make_app(
    config: RouterConfig, pipeline: Pipeline, registry: Registry, metrics: Metrics
) -> web.Application:
    status = StatusRoutes(registry)
    routes: list[tuple[str, str, Handler]] = [
        *(("POST", r.value, InferenceRoute(r, pipeline, metrics).handle) for r in Route),
        ("GET", "/health", status.alive),
        ("GET", "/liveness", status.alive),
        ("GET", "/readiness", status.readiness),
        ("GET", "/v1/models", status.models),
        ("GET", "/v1/models/{name:.+}", status.model),
        ("GET", "/get_model_info", status.model_info),
        ("GET", "/model_info", status.model_info),
        ("GET", "/workers", status.workers),
    ]
    app = web.Application(client_max_size=config.max_payload_size, middlewares=[error_bodies])
    # A base URL that ends in a slash gives `//generate`; a careless path gives `/generate/`.
    app.add_routes(
        web.route(method, spelling, handler)
        for method, path, handler in routes
        for spelling in (path, path + "/", "/" + path)
    )
    return app
