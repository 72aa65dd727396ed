"""JSON responses, and the one place where an exception becomes an error body."""

import logging

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway_pipeline.errors import TokenwayError

logger = logging.getLogger(__name__)


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def error_response(error: TokenwayError) -> web.Response:
    return json_response(error.body(), error.status)


def as_client_error(error: Exception, request: web.Request) -> TokenwayError:
    match error:
        case TokenwayError():
            return error
        case web.HTTPRequestEntityTooLarge():
            limit = f"{request.client_max_size} bytes (--max-payload-size)"
            return TokenwayError(413, f"the request body is larger than {limit}")
        case web.HTTPException():
            return TokenwayError(error.status, f"{request.method} {request.path}: {error.reason}")
        case web.RequestPayloadError():
            return TokenwayError(400, f"the request body cannot be read: {error}")
    logger.error("%s %s failed", request.method, request.path, exc_info=error)
    return TokenwayError(500, "the router failed; its log has the cause")


@web.middleware
async def error_bodies(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        response = error_response(as_client_error(error, request))
        if isinstance(error, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = error.headers["Allow"]
        return response
