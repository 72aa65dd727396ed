"""The table of routes, by the key that each needs."""

from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.api.handlers import Handlers
from tokenway.api.http_exchange import HttpExchange
from tokenway.api.outages import warning_if_cut_off
from tokenway.api.responses import json_response
from tokenway.api.tokens import local_first
from tokenway.api.wire import WriteBatch
from tokenway.config import RouterConfig
from tokenway_pipeline.preparation.prepared import Route

Routes = list[tuple[str, str, Handler]]


class Group(NamedTuple):
    name: str
    routes: Routes
    key: str | None


def route_groups(config: RouterConfig, handlers: Handlers) -> list[Group]:
    status, workers, controls = handlers.status, handlers.workers, handlers.controls

    async def openapi(_: web.Request) -> web.Response:
        from tokenway.api.openapi import describe

        listed = [(m, path, g.name, bool(g.key)) for g in groups for m, path, _ in g.routes]
        return json_response(describe((("GET", "/", "probes", False), *listed)))

    probes: Routes = [
        ("GET", "/health", status.alive),
        ("GET", "/liveness", status.alive),
        ("GET", "/readiness", status.readiness),
        ("GET", "/health_generate", status.readiness),
    ]
    serving: Routes = [
        *(("POST", r.value, _inference(r, handlers)) for r in Route),
        ("GET", "/v1/models", status.models),
        ("GET", "/v1/models/{name:.+}", status.model),
        ("GET", "/get_model_info", status.model_info),
        ("GET", "/model_info", status.model_info),
        ("GET", "/openapi.json", openapi),
    ]
    admin: Routes = [
        ("GET", "/status", handlers.page.figures),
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
        changing = {run for method, _, run in admin if method != "GET"}
        admin = [
            (method, path, warning_if_cut_off(run, handlers.peers) if run in changing else run)
            for method, path, run in admin
        ]
    groups = [
        Group("probes", probes, None),
        Group("serving", serving, config.api_key),
        Group("admin", admin, config.admin_api_key or config.api_key),
    ]
    return groups


def _inference(route: Route, handlers: Handlers) -> Handler:
    inference, batch = handlers.inference[route], WriteBatch()

    async def handle(request: web.Request) -> web.StreamResponse:
        return await inference.answer(HttpExchange(request, batch))

    return local_first(route, handlers.fleet, handle)
