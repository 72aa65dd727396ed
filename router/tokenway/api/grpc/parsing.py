"""Parses a request message, once it is known not to swell beyond reason in memory."""

from typing import TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from tokenway_pipeline.base.errors import TokenwayError

MessageT = TypeVar("MessageT", bound=Message)

# Two bytes on the wire can be an empty message, which takes hundreds once it is read.
MAX_FIELDS = 250_000
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def parse_request(data: bytes, kind: type[MessageT]) -> MessageT:
    try:
        if len(data) > 2 * MAX_FIELDS:
            _count_fields(memoryview(data), kind.DESCRIPTOR, 0)  # type: ignore[arg-type]
        return kind.FromString(data)
    except (DecodeError, LookupError):
        raise TokenwayError(400, f"the request is not a valid {kind.__name__}") from None


def _count_fields(data: memoryview, kind: Descriptor, count: int) -> int:
    """A packed list counts as one. No request message can contain itself, so the depth is small."""
    at = 0
    while at < len(data):
        if (count := count + 1) > MAX_FIELDS:
            raise TokenwayError(413, f"the request holds over {MAX_FIELDS} fields")
        tag, at = _read_varint(data, at)
        if tag & 7 == _VARINT:
            _, at = _read_varint(data, at)
        elif tag & 7 == _DELIMITED:
            length, at = _read_varint(data, at)
            field = kind.fields_by_number.get(tag >> 3) if tag >> 32 == 0 else None
            if field is not None and field.message_type is not None:
                count = _count_fields(data[at : at + length], field.message_type, count)
            at += length
        else:
            at += _FIXED_BYTES[tag & 7]
    return count


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
