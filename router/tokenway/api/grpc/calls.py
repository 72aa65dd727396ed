"""A call's key, request, metadata and status."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import grpc
import msgspec
from grpc import StatusCode
from multidict import CIMultiDict

from tokenway.api.uploads import Uploads
from tokenway.observability.logs import REQUEST_ID_HEADER, request_id
from tokenway_pipeline.base.errors import LimitError, RelayedError, TokenwayError

Context = grpc.aio.ServicerContext[Any, Any]

PARAM_KEY, CODE_KEY = "x-tokenway-error-param", "x-tokenway-error-code"
_STATUSES = {
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    501: StatusCode.UNIMPLEMENTED,
    502: StatusCode.UNAVAILABLE,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# Clients refuse trailers above 8 kB, and percent-encoding can triple a text.
_MAX_DETAILS_BYTES = 1500
_MAX_VALUE_CHARS = 256


def fail(context: Context, error: TokenwayError, rename: Callable[[str], str] = str) -> None:
    """`rename` gives the name that the request message has for a field."""
    if isinstance(error, RelayedError):
        error = _in_its_own_words(error)
    message, param = error.message, error.param
    if param and message.startswith(param):
        message, param = rename(param) + message.removeprefix(param), rename(param)
    otherwise = StatusCode.INVALID_ARGUMENT if error.status < 500 else StatusCode.INTERNAL
    is_mismatch = error.code == "output_mismatch"
    context.set_code(
        StatusCode.DATA_LOSS if is_mismatch else _STATUSES.get(error.status, otherwise)
    )
    details = message.encode(errors="replace")[:_MAX_DETAILS_BYTES]
    context.set_details(details.decode(errors="ignore"))
    trailers = {PARAM_KEY: param, CODE_KEY: error.code}
    if isinstance(error, LimitError):  # gRPC's own retries obey the second.
        trailers["retry-after"] = str(error.retry_seconds)
        trailers["grpc-retry-pushback-ms"] = str(1000 * error.retry_seconds)
    context.set_trailing_metadata(
        [
            (key, quote(value, safe="[], ", errors="replace")[:_MAX_VALUE_CHARS])
            for key, value in trailers.items()
            if value
        ]
    )


def _in_its_own_words(error: RelayedError) -> TokenwayError:
    message, param = error.content.decode(errors="replace") or error.message, None
    try:
        body = msgspec.json.decode(error.content)
    except (ValueError, RecursionError):
        body = None
    match body:
        case {"error": {"message": str(message), **rest}} | {"message": str(message), **rest}:
            param = named if isinstance(named := rest.get("param"), str) else None
    return TokenwayError(error.status, message, param=param, code=error.code)


_is_passed_on = re.compile(r"x-[a-z0-9_.-]+(?<!-bin)").fullmatch


def read_headers(context: Context) -> Mapping[str, str]:
    """The metadata, less what only gRPC understands."""
    return CIMultiDict(
        (name, value)
        for name, value in context.invocation_metadata() or ()
        if isinstance(value, str) and not name.startswith("grpc-")
    )


def as_metadata(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that describe the reply rather than its HTTP, where metadata can hold them."""
    return {
        name.lower(): value
        for name, value in headers.items()
        if _is_passed_on(name.lower()) and value.isascii() and value.isprintable()
    }


async def read_request(context: Context, uploads: Uploads) -> bytes:
    with uploads.begin() as upload:
        data = await upload.receive(context.read())
    if not isinstance(data, bytes):
        raise TokenwayError(400, "the call brought no request message")
    return data


Caller = TypeVar("Caller")


def guarded(
    method: Callable[[Context, Mapping[str, str], Caller], Awaitable[None]],
    check: Callable[[Mapping[str, str]], Caller],
) -> "grpc.RpcMethodHandler[bytes, bytes]":
    """Every method streams both ways, which looks the same on the wire as one message each way.

    gRPC then calls it before the request has arrived, so none is read without the key.
    """

    async def check_then_run(_requests: object, context: Context) -> None:
        headers = read_headers(context)
        try:
            await method(context, headers, check(headers))
        except TokenwayError as error:
            await context.send_initial_metadata([(REQUEST_ID_HEADER.lower(), request_id(headers))])
            fail(context, error)

    return grpc.stream_stream_rpc_method_handler(check_then_run)
