"""Serves the table of routes with aiohttp."""

from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.api.access import guarded
from tokenway.api.handlers import Handlers
from tokenway.api.listening import SHORTCUTS
from tokenway.api.responses import error_bodies
from tokenway.api.routes import route_groups
from tokenway.config import RouterConfig


def make_app(config: RouterConfig, handlers: Handlers) -> web.Application:
    routes = [
        (method, path, guarded(handler, group.key))
        for group in route_groups(config, handlers)
        for method, path, handler in group.routes
    ]
    app = web.Application(client_max_size=config.max_payload_size, middlewares=[error_bodies])
    # A base URL that ends in a slash gives `//generate`; a careless path gives `/generate/`.
    app.add_routes(
        web.route(method, spelling, handler)
        for method, path, handler in routes
        for spelling in (path, path + "/", "/" + path)
    )
    app.router.add_get("/", handlers.page.page)
    shortcuts: dict[str, Handler] = {
        path: partial(error_bodies, handler=handler)
        for _, path, handler in routes
        if path in handlers.inference
    }
    app[SHORTCUTS] = shortcuts
    return app
