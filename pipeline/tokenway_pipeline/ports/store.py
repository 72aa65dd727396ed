"""What the pipeline needs to remember between requests: append-only logs that expire.

A log is a list of records under a key. It can begin as a fork of another, and then shares that
one's first records without a copy, so a conversation and all its branches are stored once.

A log ends when it is deleted or expires. A full store also ends logs that are not pinned, the
nearest to its expiry first. Its key is then unknown. Its records are erased, except those that a
fork still shares, which go with the last such fork.

The store does not look inside a record. Whoever writes one puts a format version in it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tokenway_pipeline.base.errors import TokenwayError

# What a record counts towards the store's bound, beside its own bytes.
RECORD_OVERHEAD = 256


class Fork(NamedTuple):
    key: str
    length: int  # how many of that log's first records are shared


class StoreError(TokenwayError):
    def __init__(self, cause: str) -> None:
        super().__init__(503, f"the store failed: {cause}", code="store_failed")


class StoreFullError(StoreError):
    def __init__(self) -> None:
        super().__init__("this does not fit in --store-max-mb beside the sessions that are open")


class Store(Protocol):
    """Each call is atomic for all processes and replicas, and may raise `StoreError`."""

    async def append(
        self,
        key: str,
        records: Sequence[bytes],
        seconds: float,
        fork: Fork | None = None,
        *,
        pinned: bool = False,
    ) -> int:
        """Add records, and keep the log for `seconds` from now. Gives its new length.

        An unknown key begins a log, as `fork` if that is given. Where the log to be forked has
        ended, or is too short, nothing is written and the result is 0. Where no room can be made,
        nothing is written either, and it raises `StoreFullError`.
        """

    async def read(self, key: str, start: int = 0) -> list[bytes] | None:
        """The records from `start` on, which counts from the end if it is negative.

        None for an unknown key.
        """

    async def delete(self, key: str) -> bool:
        """False for an unknown key."""
