"""A prompt's ids in four bytes each. From the body to the wire, none becomes a Python object."""

from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenway_pipeline.base.limits import MAX_INT32

PackedIds: TypeAlias = "array[int]"
# For fewer ids, NumPy's calls cost more than they save.
MANY_IDS = 256
_FLAT_LIST_BYTES = b"0123456789, \t\r\n"
_MOST_SPELLED_BITS = 19


def from_numpy(ids: NDArray[Any]) -> PackedIds:
    return array("I", ids.astype(np.uint32).tobytes())


def from_json(valid_json: bytes) -> "PackedIds | None":
    """None unless it is a flat list of several ids."""
    if valid_json.translate(None, _FLAT_LIST_BYTES) != b"[]":
        return None
    # A number too large for 64 bits is read as the largest that fits, and a blank as one zero.
    ids = np.fromstring(valid_json[1:-1], dtype=np.int64, sep=",")
    return from_numpy(ids) if len(ids) > 1 and ids[ids.argmax()] <= MAX_INT32 else None


def as_json(ids: Sequence[int]) -> bytes:
    """An agent's whole history goes to an HTTP worker in each turn, so this must be quick."""
    if type(ids) is array and len(ids) >= MANY_IDS:
        bits = largest(ids).bit_length()
        if bits <= _MOST_SPELLED_BITS:
            text = _spellings(bits).take(np.asarray(ids)).tobytes().translate(None, b"\0")
            return b"[%b]" % text[:-1]
    return msgspec.json.encode(list(ids))


@cache
def _spellings(bits: int) -> NDArray[np.uint64]:
    """For each id, eight bytes: zero bytes, its digits and a comma."""
    ids = np.arange(1 << bits, dtype=np.uint32)
    table = np.zeros((len(ids), 8), np.uint8)
    table[:, 7] = ord(",")
    for place in range(6):
        first = 10**place if place else 0
        table[first:, 6 - place] = ids[first:] // 10**place % 10 + ord("0")
    return table.view(np.uint64).ravel()


def largest(ids: Sequence[int]) -> int:
    if type(ids) is array and len(ids) >= MANY_IDS:
        return int(ids[np.asarray(ids).argmax()])
    return max(ids)
