"""A prompt's ids in four bytes each. From the body to the wire, none becomes a Python object."""

from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenway_pipeline.base.limits import MAX_INT32

PackedIds: TypeAlias = "array[int]"
# For fewer ids, NumPy's calls cost more than they save.
MANY_IDS = 256
_FLAT_LIST_BYTES = b"0123456789, \t\r\n"


def from_numpy(ids: NDArray[Any]) -> PackedIds:
    return array("I", ids.astype(np.uint32).tobytes())


def from_json(valid_json: bytes) -> "PackedIds | None":
    """None unless it is a flat list of several ids."""
    if valid_json.translate(None, _FLAT_LIST_BYTES) != b"[]":
        return None
    # A number too large for 64 bits is read as the largest that fits, and a blank as one zero.
    ids = np.fromstring(valid_json[1:-1], dtype=np.int64, sep=",")
    return from_numpy(ids) if len(ids) > 1 and ids.max() <= MAX_INT32 else None


def largest(ids: Sequence[int]) -> int:
    return int(np.asarray(ids).max()) if type(ids) is array and len(ids) >= MANY_IDS else max(ids)
