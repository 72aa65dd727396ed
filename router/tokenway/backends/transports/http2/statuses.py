"""The gRPC status that an HTTP status or a stream reset stands for."""

from grpc import StatusCode

from tokenway.backends.transports.http2.frames import ErrorCode

Status = tuple[StatusCode, str]

_BY_HTTP_STATUS = {
    "400": StatusCode.INTERNAL,
    "401": StatusCode.UNAUTHENTICATED,
    "403": StatusCode.PERMISSION_DENIED,
    "404": StatusCode.UNIMPLEMENTED,
    **dict.fromkeys(["429", "502", "503", "504"], StatusCode.UNAVAILABLE),
}
_BY_ERROR_CODE: dict[int, StatusCode] = {
    ErrorCode.REFUSED_STREAM: StatusCode.UNAVAILABLE,
    ErrorCode.CANCEL: StatusCode.CANCELLED,
    ErrorCode.ENHANCE_YOUR_CALM: StatusCode.RESOURCE_EXHAUSTED,
    ErrorCode.INADEQUATE_SECURITY: StatusCode.PERMISSION_DENIED,
}


def of_plain_http(http_status: str, content_type: str) -> Status:
    details = f"the answer is not gRPC: HTTP status {http_status}, content type {content_type!r}"
    return _BY_HTTP_STATUS.get(http_status, StatusCode.UNKNOWN), details


def of_reset(error_code: int) -> Status:
    details = f"the server reset the stream with HTTP/2 error {error_code}"
    return _BY_ERROR_CODE.get(error_code, StatusCode.INTERNAL), details
