"""RL sessions: an ordinary agent sends text, and a trainer gets the exact ids of its turns.

The invariant: each token with mask 1 was sampled with exactly the tokens before it as its prompt.
It holds because a turn's record is made of the ids that went to the worker and came back, and the
next prompt begins with those ids.

`turns.py` follows one request. This module keeps the sessions in the store.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import to_json
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.base.settings import SessionLimits
from tokenway_pipeline.ports.store import Fork, Store
from tokenway_pipeline.sessions.index import Index
from tokenway_pipeline.sessions.options import SessionOptions
from tokenway_pipeline.sessions.records import (
    Header,
    Listing,
    Turn,
    TurnRows,
    pack,
    rows_key,
    session_key,
    unpack,
)
from tokenway_pipeline.sessions.tree import Session

# Of the records that a process keeps in memory. Others are read again when a turn needs them.
_CACHE_BYTES = 256 << 20
_TURN_OVERHEAD = 1500  # what a record's objects take in memory, beside its bytes


class _Loaded:
    """A session, and how much of its log that is."""

    def __init__(self, first: bytes) -> None:
        self.session = Session(unpack(first, Header))
        self.length, self.last = 1, first
        self.memory = len(first) + _TURN_OVERHEAD
        self.stored = len(first)

    def add(self, record: bytes) -> None:
        turn = unpack(record, Header | Turn)
        self.length, self.last = self.length + 1, record
        if not isinstance(turn, Turn) or turn.nonce != self.session.header.nonce:
            return  # It was meant for another session with this id.
        if self.session.is_open_to(turn.tenant):
            self.session.add(turn)
            self.memory += len(record) + _TURN_OVERHEAD
            self.stored += len(record) + turn.rows_bytes


class Sessions:
    def __init__(self, store: Store, limits: SessionLimits, roots: dict[object, int]) -> None:
        """`roots` counts the turns that begin a trajectory, by their reasons."""
        self._store = store
        self._limits = limits
        self._index = Index(store, limits.max_age)
        self._creating = asyncio.Lock()
        self._cache: OrderedDict[str, _Loaded] = OrderedDict()  # least recently used first
        self._cached_bytes = 0
        self._roots = roots

    async def create(self, options: SessionOptions) -> Header:
        now, sampling = time.time(), options.sampling_params
        header = Header(
            id=options.session_id or new_id(),
            nonce=new_id(),
            created=now,
            expires=now + self._limits.max_age,
            model=options.model or None,
            sampling_params=to_json(sampling.model_dump(exclude_unset=True)),
            metadata=to_json(options.metadata),
            tensors=options.tensors,
            keep_reasoning=options.keep_reasoning,
            max_seq_len=options.max_seq_len,
            tenant=options.tenant or None,
        )
        self._check_size(len(pack(header)))
        # Shielded, or a client that hangs up could leave a session that is counted and not there.
        await asyncio.shield(self._create(header))
        return header

    async def _create(self, header: Header) -> None:
        key, store = session_key(header.id), self._store
        listing = Listing(header.id, header.nonce, header.created, header.expires)
        if await store.read(key, -1) is not None:
            raise _taken(header.id)
        async with self._creating:
            await self._check_count(1)
            await self._index.note(listing)
        try:
            await self._check_count(0)  # Another process may have taken the last place.
            if header.tensors:
                await store.append(
                    rows_key(header.nonce), [pack(TurnRows("", {}))], _left(header), pinned=True
                )
            if await store.append(key, [pack(header)], _left(header), pinned=True) > 1:
                raise _taken(header.id)
        except TokenwayError:
            await self._close(listing)
            raise

    async def open_sessions(self) -> list[Listing]:
        """Of all processes and replicas, the oldest first."""
        return sorted(await self._index.open_sessions(), key=lambda listing: listing.created)

    async def load(self, session_id: str) -> Session:
        """With every turn that is recorded. It reads only those that this process lacks."""
        key = session_key(session_id)
        while True:
            known = self._cache.get(session_id)
            length, last = (known.length, known.last) if known else (0, b"")
            records = await self._store.read(key, max(0, length - 1))
            if records is not None and (known is None or records[:1] == [last]):
                break
            self._forget(session_id)
            if records is None:
                raise _unknown(session_id)
        # Another turn may have added some of these meanwhile.
        unread = records[1 + known.length - length :] if known else records[1:]
        return self._keep(known or _Loaded(records[0]), unread)

    async def load_for(self, tenant: str, session_id: str) -> Session:
        """Another tenant's session is an unknown one."""
        session = await self.load(session_id)
        if not session.is_open_to(tenant):
            raise _unknown(session_id)
        return session

    async def snapshot(self, session_id: str) -> Session:
        """A copy to which no later turn is added, for work on a thread."""
        session = await self.load(session_id)
        copy = Session(session.header)
        for turn in session.turns:
            copy.add(turn)
        return copy

    async def read_rows(self, session: Session) -> list[bytes]:
        """For `read_trajectories`. They cover at least the turns that `session` has."""
        if not session.header.tensors:
            return []
        if (records := await self._store.read(rows_key(session.header.nonce))) is None:
            raise _unknown(session.header.id)
        return records

    async def record(self, header: Header, turn: Turn, rows: bytes) -> None:
        """The rows go first, so that no turn is ever without its own."""
        record = pack(turn)
        if header.id not in self._cache:
            await self.load(header.id)
        loaded = self._cache[header.id]
        self._check_size(loaded.stored + len(record) + len(rows))
        if loaded.session.header.nonce != header.nonce or not loaded.session.is_open_to(
            turn.tenant
        ):
            raise _unknown(header.id)
        is_unclaimed = loaded.session.tenant is None
        if rows:
            await self._extend(header, rows_key(header.nonce), rows)
        length = await self._extend(header, session_key(header.id), record)
        if is_unclaimed and length > 2:  # Another turn got there sooner, perhaps another tenant's.
            await self.load_for(turn.tenant, header.id)
        if turn.root:
            self._roots[turn.root.reason.value] += 1

    async def delete(self, session_id: str) -> None:
        await asyncio.shield(self._delete(session_id))

    async def _delete(self, session_id: str) -> None:
        # By the index, which can count a session whose creation failed halfway.
        listings = [one for one in await self._index.open_sessions() if one.id == session_id]
        was_there = await self._store.delete(session_key(session_id))
        self._forget(session_id)
        for listing in listings:
            await self._close(listing)
        if not was_there:
            raise _unknown(session_id)

    async def _close(self, listing: Listing) -> None:
        await self._store.delete(rows_key(listing.nonce))
        await self._index.note(replace(listing, is_open=False))

    async def _extend(self, header: Header, key: str, record: bytes) -> int:
        # As a fork of itself, a log that has ended is not begun again.
        length = await self._store.append(key, [record], _left(header), Fork(key, 1), pinned=True)
        if not length:
            raise _unknown(header.id)
        return length

    async def _check_count(self, more: int) -> None:
        if len(await self._index.open_sessions()) + more > (most := self._limits.max_count):
            message = f"{most} sessions are open, which is --max-sessions; delete those that ended"
            raise TokenwayError(429, message, code="too_many_sessions")

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.max_bytes):
            message = (
                f"this would make the session larger than {most / 1e6:g} MB (--session-max-mb)"
            )
            raise TokenwayError(413, message, code="session_too_large")

    def _keep(self, loaded: _Loaded, records: Sequence[bytes]) -> Session:
        session_id = loaded.session.header.id
        self._forget(session_id)
        for record in records:
            loaded.add(record)
        while self._cache and self._cached_bytes + loaded.memory > _CACHE_BYTES:
            self._forget(next(iter(self._cache)))
        self._cache[session_id] = loaded
        self._cached_bytes += loaded.memory
        return loaded.session

    def _forget(self, session_id: str) -> None:
        if loaded := self._cache.pop(session_id, None):
            self._cached_bytes -= loaded.memory


def _left(header: Header) -> float:
    """In seconds."""
    return max(0.001, header.expires - time.time())


def _unknown(session_id: str) -> TokenwayError:
    message = (
        f"there is no session {session_id[:128]!r}; one ends when it is deleted, or after "
        "--session-max-age-secs"
    )
    return TokenwayError(404, message, code="session_not_found")


def _taken(session_id: str) -> TokenwayError:
    message = f"session_id: {session_id!r} is open already"
    return TokenwayError(409, message, param="session_id", code="session_exists")
