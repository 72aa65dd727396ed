"""Lets pages of other origins call the routes that clients use."""

from collections.abc import Iterable, Mapping, Set
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.api.http.bodies import error_response
from tokenway.api.http.listening import SHORTCUTS
from tokenway_pipeline.base.errors import TokenwayError

# For a reply whose head is sent before its handler returns. Each request has a task of its own.
CORS_HEADERS = ContextVar[Mapping[str, str]]("cors_headers", default=MappingProxyType({}))

_VARY = {"Vary": "Origin"}
_ASKED_METHOD, _ASKED_HEADERS = "Access-Control-Request-Method", "Access-Control-Request-Headers"


def allow_origins(app: web.Application, origins: Set[str], closed_paths: Iterable[str]) -> None:
    """Call it once the application has its shortcuts, none of which may be a closed path."""
    # By path and not by route: a browser remembers the allowed headers for a URL, whatever method
    # it asked about.
    closed = web.UrlDispatcher()
    for path in closed_paths:
        closed.add_route("*", path, _refuse_admin)

    async def share(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = "*" if "*" in origins else request.headers.get("Origin", "")
        headers = _VARY
        if origin in origins:
            # A browser reads `*` as every header, since cookies are never allowed.
            allowed = {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}
            headers = headers | allowed
        CORS_HEADERS.set(headers)
        response = await handler(request)
        if isinstance(response, web.Response):  # Any other kind has been sent.
            response.headers.update(headers)
        return response

    async def answer_preflight(request: web.Request) -> web.Response:
        if "*" not in origins and request.headers.get("Origin") not in origins:
            return _refusal("this origin is not among --cors-allowed-origins")
        headers = {"Access-Control-Allow-Methods": "GET, POST, DELETE"}
        headers["Access-Control-Max-Age"] = "3600"
        # The SDKs add headers of their own, and more with each release.
        if asked := request.headers.get(_ASKED_HEADERS):
            headers["Access-Control-Allow-Headers"] = asked if asked.isprintable() else ""
        return web.Response(status=204, headers=headers)

    @web.middleware
    async def cors(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_preflight = request.method == "OPTIONS" and _ASKED_METHOD in request.headers
        if (match := await closed.resolve(request)).http_exception is None:
            return await (match.handler if is_preflight else handler)(request)
        return await share(request, answer_preflight if is_preflight else handler)

    app.middlewares.insert(0, cors)
    for path, shortcut in app[SHORTCUTS].items():
        app[SHORTCUTS][path] = partial(share, handler=shortcut)


async def _refuse_admin(_: web.Request) -> web.Response:
    return _refusal("the admin routes are closed to other origins")


def _refusal(cause: str) -> web.Response:
    return error_response(TokenwayError(403, cause, code="origin_not_allowed"), {}, None)
