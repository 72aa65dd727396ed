"""What a gRPC status means for the client."""

from grpc import StatusCode

from tokenway_pipeline.errors import WorkerError

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.NOT_FOUND: 400,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


def worker_error(code: StatusCode, details: str) -> WorkerError:
    status = _HTTP_STATUS.get(code, 502)
    if status == 400:
        return WorkerError(status, details or f"the worker refused the request ({code.name})")
    return WorkerError(status, f"the worker failed ({code.name}): {details}")
