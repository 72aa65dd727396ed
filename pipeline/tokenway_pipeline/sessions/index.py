"""The list of open sessions, which all processes and replicas keep in the store together."""

import asyncio
import time
from dataclasses import dataclass, field

from tokenway_pipeline.ports.store import Store
from tokenway_pipeline.sessions.records import DAY_SECONDS, Listing, index_key, pack, unpack


@dataclass(slots=True)
class _Day:
    """What has been read of the log of the sessions that expire on one day."""

    length: int = 0
    last: bytes = b""
    open: dict[str, Listing] = field(default_factory=dict)  # by nonce


class Index:
    """A log cannot shrink, so each day has its own, which expires after its sessions."""

    def __init__(self, store: Store, max_age: float) -> None:
        self._store = store
        self._max_age = max_age
        self._days: dict[int, _Day] = {}
        self._reading = asyncio.Lock()

    async def note(self, listing: Listing) -> None:
        day = int(listing.expires // DAY_SECONDS)
        seconds = (day + 1) * DAY_SECONDS + 60 - time.time()
        await self._store.append(index_key(day), [pack(listing)], seconds, pinned=True)

    async def open_sessions(self) -> list[Listing]:
        async with self._reading:
            now = time.time()
            days = range(int(now // DAY_SECONDS), int((now + self._max_age) // DAY_SECONDS) + 1)
            self._days = {day: await self._read(day, self._days.get(day, _Day())) for day in days}
        return [
            one for day in self._days.values() for one in day.open.values() if one.expires > now
        ]

    async def _read(self, day: int, known: _Day) -> _Day:
        records = await self._store.read(index_key(day), max(0, known.length - 1)) or []
        if known.length and records[:1] != [known.last]:  # The store has lost what was read.
            return await self._read(day, _Day())
        for record in records[bool(known.length) :]:
            listing: Listing = unpack(record, Listing)
            known.length, known.last = known.length + 1, record
            if listing.is_open:
                known.open[listing.nonce] = listing
            else:
                known.open.pop(listing.nonce, None)
        return known
