"""A request's error as an HTTP status, and in SGLang's shapes."""

from http import HTTPStatus
from typing import Any

from grpc import StatusCode

from tokenway_worker.errors import RequestError

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


def status_of(error: RequestError) -> int:
    return _STATUSES.get(error.code, 500)


def error_object(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"object": "error", "message": str(error), "type": kind, "param": None, "code": status}
