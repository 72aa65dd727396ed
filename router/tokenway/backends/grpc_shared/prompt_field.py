"""Writes a prompt's ids into a protobuf message."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenway_pipeline.model.packed_ids import MANY_IDS, largest

_LENGTH_DELIMITED = 2


def serialize_with_prompt(request: Any, ids: Sequence[int]) -> bytes:
    """For a message with `tokenized.input_ids`, as both SGLang's and vLLM's requests have."""
    if len(ids) < MANY_IDS or largest(ids) >> 28:
        request.tokenized.input_ids.extend(list(ids))
        return bytes(request.SerializeToString())
    # The library would take them one Python object at a time. A parser merges what is appended.
    outer = request.DESCRIPTOR.fields_by_name["tokenized"]
    inner = outer.message_type.fields_by_name["input_ids"]
    field = _delimited(outer.number, _delimited(inner.number, _four_byte_varints(ids)))
    return bytes(request.SerializeToString()) + field


def _four_byte_varints(ids: Sequence[int]) -> bytes:
    """Seven bits in each byte. A varint may be longer than its value needs."""
    value = np.asarray(ids, dtype=np.uint32)
    halves = value & 0x3FFF | value << 2 & 0x3FFF0000
    sevens = halves & 0x007F007F | halves << 1 & 0x7F007F00
    return (sevens | 0x00808080).astype("<u4", copy=False).tobytes()


def _delimited(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
