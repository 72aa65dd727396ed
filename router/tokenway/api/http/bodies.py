"""Bodies in and out, and the one place where an exception becomes an error response."""

import asyncio
import logging
import re
from collections.abc import Mapping
from io import BytesIO
from typing import Any, TypeVar

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler

from tokenway.aiohttp_internals import abandon_body, body_if_arrived
from tokenway.api.uploads import Uploads
from tokenway.api.warnings import warning_headers
from tokenway.observability.logs import REQUEST_ID_HEADER, request_id
from tokenway_pipeline.base.errors import LimitError, RelayedError, TokenwayError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.dialects import DIALECTS
from tokenway_pipeline.dialects.dialect import Dialect, openai_error
from tokenway_pipeline.dialects.responses.request import refusal_of_route
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import as_utf8, parse_object, validate
from tokenway_pipeline.preparation.schemas import Body

logger = logging.getLogger(__name__)

BodyT = TypeVar("BodyT", bound=Body)
UPLOADS = web.AppKey("uploads", Uploads)
_ADVICE = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
# A client's pool would otherwise send its next try down the same connection.
_LAST_ON_A_CONNECTION = ("shutting_down", "unreadable_body", "request_body_stalled")
_IN_A_SESSION = re.compile(r"^/sessions/[^/]+(/v1(?=/v1/))?(?=/)")


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    headers = {**(headers or {}), "Content-Type": "application/json"}
    return web.Response(body=encode(value), status=status, headers=headers)


def error_response(
    error: TokenwayError, headers: Mapping[str, str], dialect: Dialect[Any] | None
) -> web.Response:
    if isinstance(error, RelayedError):
        headers = {**error.headers, REQUEST_ID_HEADER: headers[REQUEST_ID_HEADER]}
        return web.Response(body=error.content, status=error.status, headers=headers)
    body = dialect.error(error, in_stream=False) if dialect else encode(openai_error(error))
    headers = {**headers, **_ADVICE.get(error.status, {}), "Content-Type": "application/json"}
    response = web.Response(body=body, status=error.status, headers=headers)
    if isinstance(error, LimitError):
        response.headers["Retry-After"] = str(error.retry_seconds)
    if error.code in _LAST_ON_A_CONNECTION:
        response.force_close()
    return response


def refuse_malformed(cause: str) -> web.Response:
    error = TokenwayError(400, f"the request is not valid HTTP: {cause}", code="unreadable_body")
    return error_response(error, {}, None)


async def read_bytes(request: web.Request, uploads: Uploads | None = None) -> bytes:
    """The way to read a body. `uploads` is needed where the request has skipped the routing."""
    if body := body_if_arrived(request):
        return body
    content, limit = request.content, request.client_max_size
    if (declared := request.content_length or 0) > limit:
        raise web.HTTPRequestEntityTooLarge(limit, declared)
    if _holds_back_body(request):
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    uploads, received = uploads or request.app[UPLOADS], BytesIO()
    with uploads.begin() as upload:
        while data := await upload.receive(content.readany()):
            if upload.size + received.write(data) > limit:
                raise web.HTTPRequestEntityTooLarge(limit, received.tell())
            await uploads.count(upload, len(data))
            if "Content-Encoding" in request.headers:  # A few bytes can unpack to very many.
                await asyncio.sleep(0)
    if error := content.exception():
        raise error
    return received.getvalue()


async def postpone_continue(request: web.Request) -> None:
    """`read_bytes` sends it, so a request that is refused by its head never sends its body."""
    if request.version >= HttpVersion11 and request.headers["Expect"].lower() != "100-continue":
        raise web.HTTPExpectationFailed(text="Expect: only 100-continue is understood")


@web.middleware
async def close_if_unsent(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Else the client's next request would be taken for the body that it held back."""
    response = await handler(request)
    if _holds_back_body(request):
        response.force_close()
    return response


def _holds_back_body(request: web.Request) -> bool:
    expects = "Expect" in request.headers and request.version >= HttpVersion11
    return expects and not request.content.is_eof()


async def read_body(
    request: web.Request, schema: type[BodyT], *, reviews_extras: bool = True
) -> tuple[BodyT, dict[str, str]]:
    """An admin route's fields, from its body or its query, and the header that warns of others."""
    content = as_utf8(await read_bytes(request))
    query = {name: int(text) if text.isdecimal() else text for name, text in request.query.items()}
    body = validate(schema, query | (parse_object(content) if content.strip() else {}))
    audit = Audit()
    if reviews_extras:
        audit.review_extras(body)
    return body, warning_headers(request.path, audit.warning_texts())


def as_client_error(error: Exception, request: web.Request) -> TokenwayError:
    match error:
        case TokenwayError():
            if error.code in _LAST_ON_A_CONNECTION:
                abandon_body(request)
            return error
        case web.HTTPRequestEntityTooLarge():
            limit = f"{request.client_max_size} bytes (--max-payload-size)"
            return TokenwayError(413, f"the request body is larger than {limit}")
        case web.HTTPNotFound() | web.HTTPMethodNotAllowed() if refusal := refusal_of_route(
            request.path, request.headers
        ):
            return refusal
        case web.HTTPNotFound():
            return TokenwayError(404, f"{request.method} {request.path}: Not Found{_hint(request)}")
        case web.HTTPException():
            return TokenwayError(error.status, f"{request.method} {request.path}: {error.reason}")
        case web.RequestPayloadError():
            abandon_body(request)
            cause = getattr(error.__cause__, "message", error)
            message = f"the request body cannot be read: {cause}"
            return TokenwayError(400, message, code="unreadable_body")
    logger.error("%s %s failed", request.method, request.path, exc_info=error)
    return TokenwayError(500, "the router failed; its log has the cause")


def _hint(request: web.Request) -> str:
    """Most wrong paths come from a base URL with too much or too little in it."""
    path = request.path.rstrip("/")
    if path == "/metrics":
        return "; the metrics are on --prometheus-port"
    if _IN_A_SESSION.match(path):  # The same route outside it would record nothing.
        return "; a session serves chat, responses, messages, token counts and models under /v1"
    known = {resource.canonical for resource in request.app.router.resources()}
    parts = path.split("/")
    for count in 2, 1:
        ending = "/" + "/".join(parts[-count:])
        for meant in "/v1" + ending, ending:
            if meant in known:
                return f"; did you mean {meant}?"
    return ""


@web.middleware
async def error_bodies(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        headers = {REQUEST_ID_HEADER: request_id(request.headers)}
        dialect = DIALECTS.get(_IN_A_SESSION.sub("", "/" + request.path.strip("/")))
        response = error_response(as_client_error(error, request), headers, dialect)
        if isinstance(error, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = error.headers["Allow"]
        return response
