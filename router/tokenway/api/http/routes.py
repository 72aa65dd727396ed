"""The table of routes, by the key that each needs, and the aiohttp application that serves it."""

from functools import partial
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.api.access import TenantHandler, for_admin, for_tenants
from tokenway.api.handlers import Handlers
from tokenway.api.http.bodies import (
    UPLOADS,
    close_if_unsent,
    error_bodies,
    json_response,
    postpone_continue,
)
from tokenway.api.http.controls import ENGINE_CALLS
from tokenway.api.http.cors import allow_origins
from tokenway.api.http.exchange import HttpExchange
from tokenway.api.http.listening import SHORTCUTS
from tokenway.api.http.sessions import AGENT_PATHS, SESSION
from tokenway.api.http.wire import WriteBatch
from tokenway.api.warnings import WARNING_HEADER
from tokenway.config import RouterConfig
from tokenway.peers import Peers
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.dialects.dialect import Dialect

Routes = list[tuple[str, str, Handler]]


class Group(NamedTuple):
    name: str
    routes: Routes
    needs_key: bool


def route_groups(config: RouterConfig, handlers: Handlers) -> list[Group]:
    status, workers, controls = handlers.status, handlers.workers, handlers.controls

    async def openapi(_: web.Request, tenant: Tenant) -> web.Response:
        from tokenway.api.http.openapi import describe

        listed = [(m, path, g.name, g.needs_key) for g in groups for m, path, _ in g.routes]
        return json_response(describe((("GET", "/", "probes", False), *listed)))

    probes: Routes = [
        ("GET", "/health", status.alive),
        ("GET", "/liveness", status.alive),
        ("GET", "/readiness", status.readiness),
        ("GET", "/health_generate", status.readiness),
    ]
    serving: list[tuple[str, str, TenantHandler]] = [
        *(
            ("POST", path, _inference(dialect, handlers))
            for path, dialect in handlers.dialects.items()
        ),
        ("GET", "/v1/responses/{id}", handlers.responses.get),
        ("DELETE", "/v1/responses/{id}", handlers.responses.delete),
        ("GET", "/v1/responses/{id}/input_items", handlers.responses.input_items),
        ("GET", "/v1/models", status.models),
        ("GET", "/v1/models/{name:.+}", status.model),
        ("GET", "/get_model_info", status.model_info),
        ("GET", "/model_info", status.model_info),
        ("GET", "/openapi.json", openapi),
    ]
    admin: Routes = [
        ("GET", "/status", handlers.page.figures),
        ("GET", "/status" + SESSION, handlers.session_view.get),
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
        *(("POST", path, partial(controls.call_engines, path)) for path in ENGINE_CALLS),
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
    sessions = handlers.sessions
    for path in AGENT_PATHS:
        turn = sessions.turn(handlers.dialects[path], handlers.inference[path])
        serving.append(("POST", SESSION + path, turn))
    serving += [
        (method, SESSION + path, sessions.within(run))
        for method, path, run in serving
        if path.startswith(("/v1/models", "/v1/responses/"))
    ]
    admin += [
        ("POST", "/sessions", sessions.create),
        ("GET", "/sessions", sessions.list),
        ("GET", SESSION, sessions.get),
        ("DELETE", SESSION, sessions.delete),
        ("GET", SESSION + "/trajectories", sessions.trajectories),
        ("POST", SESSION + "/samples", sessions.samples),
    ]
    tenants = handlers.tenants
    for_clients = [(method, path, for_tenants(run, tenants)) for method, path, run in serving]
    admin = [(method, path, for_admin(run, tenants)) for method, path, run in admin]
    groups = [
        Group("probes", probes, False),
        Group("serving", for_clients, tenants.need_keys),
        Group("admin", admin, tenants.guard_admin),
    ]
    return groups


def _inference(dialect: Dialect[Any], handlers: Handlers) -> TenantHandler:
    inference, batch = handlers.inference[dialect.path], WriteBatch()

    async def handle(request: web.Request, tenant: Tenant) -> web.StreamResponse:
        return await inference.answer(HttpExchange(request, dialect, batch), tenant)

    return handle


def make_app(config: RouterConfig, handlers: Handlers) -> web.Application:
    groups = route_groups(config, handlers)
    routes = [route for group in groups for route in group.routes]
    # Anthropic's clients add /v1 to a session's base URL, which has it already.
    routes += [
        (method, path.replace("/v1/", "/v1/v1/"), handler)
        for method, path, handler in routes
        if path.startswith(SESSION + "/v1/")
    ]
    app = web.Application(
        client_max_size=config.max_payload_size, middlewares=[close_if_unsent, error_bodies]
    )
    app[UPLOADS] = handlers.uploads
    app.add_routes(
        web.route(method, spelling, handler, expect_handler=postpone_continue)
        for method, path, handler in routes
        for spelling in _spellings(path)
    )
    app.router.add_get("/", handlers.page.page)
    shortcuts: dict[str, Handler] = {
        path: partial(error_bodies, handler=handler)
        for _, path, handler in routes
        if path in handlers.inference
    }
    app[SHORTCUTS] = shortcuts
    if origins := config.allowed_origins():
        admin = {path for group in groups if group.name == "admin" for _, path, _ in group.routes}
        allow_origins(app, origins, [each for path in admin for each in _spellings(path)])
    return app


def _spellings(path: str) -> tuple[str, ...]:
    """A base URL that ends in a slash gives `//generate`; a careless path gives `/generate/`."""
    return path, path + "/", "/" + path


_WARNING = "the store of --state-url is away, so this reached no other replica"


def warning_if_cut_off(handler: Handler, peers: Peers) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        response = await handler(request)
        if await peers.is_cut_off():
            earlier = response.headers.get(WARNING_HEADER)
            response.headers[WARNING_HEADER] = f"{earlier}; {_WARNING}" if earlier else _WARNING
        return response

    return handle
