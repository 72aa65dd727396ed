"""HTTP/2's frame layout and numbers (RFC 9113), and the gRPC statuses of its failures."""

from enum import IntEnum
from struct import Struct

from grpc import StatusCode

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Frame types and flags are plain integers: an enum is too slow for a check on every token.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
END_STREAM = ACK = 0x01
END_HEADERS = 0x04
PADDED = 0x08
HAS_PRIORITY = 0x20

DEFAULT_WINDOW = 65_535
DEFAULT_FRAME_SIZE = 16_384
MAX_FRAME_SIZE = 2**24 - 1
MAX_INT31 = 2**31 - 1  # the largest window and stream id, and the mask for their reserved bit

FRAME_HEAD = Struct(">IBI")  # 24 bits of length and 8 of type, the flags, the stream id
SETTING = Struct(">HI")


class Setting(IntEnum):
    ENABLE_PUSH = 2
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    MAX_HEADER_LIST_SIZE = 6


class ErrorCode(IntEnum):
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11
    INADEQUATE_SECURITY = 12


class ProtocolError(Exception):
    """The server broke a rule in a way that leaves the whole connection unusable."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def frame(kind: int, flags: int, stream_id: int, payload: bytes | memoryview = b"") -> bytes:
    return FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def window_update(stream_id: int, increment: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream_id, increment.to_bytes(4))


def header_frames(stream_id: int, block: bytes, frame_size: int) -> bytes:
    frames = b""
    for start in range(0, len(block), frame_size):
        flags = END_HEADERS if start + frame_size >= len(block) else 0
        kind = CONTINUATION if start else HEADERS
        frames += frame(kind, flags, stream_id, block[start : start + frame_size])
    return frames


def without_padding(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("the server sent more padding than its frame holds")
    return payload[1 : len(payload) - payload[0]]


def require_size(is_right: bool, frame_name: str) -> None:
    if not is_right:
        message = f"the server sent a {frame_name} frame of the wrong size"
        raise ProtocolError(message, ErrorCode.FRAME_SIZE_ERROR)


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


def status_of_plain_http(http_status: str, content_type: str) -> Status:
    details = f"the answer is not gRPC: HTTP status {http_status}, content type {content_type!r}"
    return _BY_HTTP_STATUS.get(http_status, StatusCode.UNKNOWN), details


def status_of_reset(error_code: int) -> Status:
    details = f"the server reset the stream with HTTP/2 error {error_code}"
    return _BY_ERROR_CODE.get(error_code, StatusCode.INTERNAL), details
