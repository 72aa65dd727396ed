"""Values that pass from one stage to the next."""

from typing import dataclass_transform

from msgspec import Struct
from msgspec.structs import replace

__all__ = ["Record", "replace"]


@dataclass_transform(frozen_default=True)
class Record(Struct, frozen=True):
    """Frozen, and several times cheaper to build than a dataclass."""
