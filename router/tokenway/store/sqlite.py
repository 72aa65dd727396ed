"""The store in a SQLite file. One thread does all the work, so no call blocks the event loop."""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tokenway_pipeline.ports.store import RECORD_OVERHEAD, Fork, StoreError, StoreFullError

T = TypeVar("T")

FILE_NAME = "store.sqlite3"
_FORMAT_VERSION = 1
_BUSY_SECONDS = 5.0
_SWEEP_BATCH = 200
# A log that has ended, but whose records a fork shares, has no key and no expiry.
_SCHEMA = f"""
CREATE TABLE logs (
    id INTEGER PRIMARY KEY, key TEXT UNIQUE, expires REAL, pinned INTEGER,
    parent INTEGER, shared INTEGER NOT NULL, length INTEGER NOT NULL
);
CREATE INDEX logs_by_expiry ON logs (expires) WHERE expires IS NOT NULL;
CREATE INDEX logs_by_parent ON logs (parent, shared) WHERE parent IS NOT NULL;
CREATE TABLE records (
    log INTEGER NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (log, position)
);
CREATE TABLE size (bytes INTEGER NOT NULL);
INSERT INTO size VALUES (0);
PRAGMA user_version = {_FORMAT_VERSION}"""
_READ = """
WITH RECURSIVE chain (id, parent, shared, stop) AS (
    SELECT id, parent, shared, length FROM logs WHERE id = :log
    UNION ALL
    SELECT logs.id, logs.parent, logs.shared, min(chain.shared, chain.stop)
    FROM chain JOIN logs ON logs.id = chain.parent WHERE chain.shared > :start
)
SELECT position, data FROM chain JOIN records ON log = id
WHERE position >= :start AND position < stop
"""


class SqliteStore:
    """Without a `folder`, the file has no name, so it goes even if the process is killed."""

    def __init__(self, folder: Path | None, max_bytes: int, *, lasting: bool = True) -> None:
        self._connect = partial(_connect, folder, lasting)
        self._max_bytes = max_bytes
        self._database: _Database | None = None
        self._thread = ThreadPoolExecutor(1, "tokenway-store")
        self._is_used = False

    async def open(self) -> None:
        """Otherwise the first call does."""
        await self._run(lambda _: None)

    async def append(
        self,
        key: str,
        records: Sequence[bytes],
        seconds: float,
        fork: Fork | None = None,
        *,
        pinned: bool = False,
    ) -> int:
        return await self._run(_Database.append, key, records, seconds, fork, pinned)

    async def read(self, key: str, start: int = 0) -> list[bytes] | None:
        return await self._run(_Database.read, key, start)

    async def delete(self, key: str) -> bool:
        return await self._run(_Database.delete, key)

    async def sweep(self) -> None:
        # In batches, so that requests get their turn.
        while self._is_used and await self._run(_Database.sweep):
            pass

    async def close(self) -> None:
        if self._is_used:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._close)
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        def in_thread() -> T:
            try:
                self._database = self._database or _Database(self._connect(), self._max_bytes)
                return work(self._database, *arguments)
            except (sqlite3.Error, OSError) as error:
                raise StoreError(str(error)) from None

        self._is_used = True
        return await asyncio.get_running_loop().run_in_executor(self._thread, in_thread)

    def _close(self) -> None:
        if self._database:
            self._database.connection.close()


class _Database:
    def __init__(self, connection: sqlite3.Connection, max_bytes: int) -> None:
        self.connection = connection
        self._execute = connection.execute
        self._max_bytes = max_bytes

    def append(
        self, key: str, records: Sequence[bytes], seconds: float, fork: Fork | None, pinned: bool
    ) -> int:
        added = sum(len(record) + RECORD_OVERHEAD for record in records)
        if added > self._max_bytes:
            raise StoreFullError
        expires = time.time() + seconds
        with _transaction(self.connection, "IMMEDIATE"):
            found = self._find(key) or self._begin(key, fork)
            if found is None:
                return 0
            log, length = found
            rows = [(log, position, record) for position, record in enumerate(records, length)]
            self.connection.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)
            length += len(records)
            self._execute(
                "UPDATE logs SET length = ?, expires = ?, pinned = ? WHERE id = ?",
                (length, expires, pinned, log),
            )
            self._execute("UPDATE size SET bytes = bytes + ?", (added,))
            self._make_room(log)
        return length

    def read(self, key: str, start: int) -> list[bytes] | None:
        with _transaction(self.connection, "DEFERRED"):
            if (found := self._find(key)) is None:
                return None
            log, length = found
            rows = self._execute(_READ, {"log": log, "start": start + length * (start < 0)})
            return [data for _, data in sorted(rows)]

    def delete(self, key: str) -> bool:
        with _transaction(self.connection, "IMMEDIATE"):
            if (found := self._find(key)) is None:
                return False
            self._end(found[0])
        self._empty_journal()
        return True

    def sweep(self) -> bool:
        """Whether more may have expired."""
        with _transaction(self.connection, "IMMEDIATE"):
            expired = self._execute(
                "SELECT id FROM logs WHERE expires <= ? LIMIT ?", (time.time(), _SWEEP_BATCH)
            ).fetchall()
            for (log,) in expired:
                self._end(log)
        if len(expired) == _SWEEP_BATCH:
            return True
        self._empty_journal()
        return False

    def _find(self, key: str) -> tuple[int, int] | None:
        found: tuple[int, int] | None = self._execute(
            "SELECT id, length FROM logs WHERE key = ? AND expires > ?", (key, time.time())
        ).fetchone()
        return found

    def _begin(self, key: str, fork: Fork | None) -> tuple[int, int] | None:
        if expired := self._execute("SELECT id FROM logs WHERE key = ?", (key,)).fetchone():
            self._end(expired[0])
        parent, shared = None, 0
        if fork:
            found = self._find(fork.key)
            if found is None or found[1] < fork.length:
                return None
            parent, shared = found[0], fork.length
        inserted = self._execute(
            "INSERT INTO logs (key, parent, shared, length) VALUES (?, ?, ?, ?)",
            (key, parent, shared, shared),
        )
        assert inserted.lastrowid is not None
        return inserted.lastrowid, shared

    def _make_room(self, own: int) -> None:
        """An error undoes the whole transaction."""
        while self._execute("SELECT bytes FROM size").fetchone()[0] > self._max_bytes:
            other = self._execute(
                "SELECT id FROM logs WHERE expires > 0 AND id != ? "
                "AND (pinned IS NOT 1 OR expires <= ?) ORDER BY expires LIMIT 1",
                (own, time.time()),
            ).fetchone()
            if other is None:
                raise StoreFullError
            self._end(other[0])

    def _end(self, log: int) -> None:
        """Erase what no fork shares, here and in each log that was kept only for this one."""
        execute = self._execute
        execute("UPDATE logs SET key = NULL, expires = NULL WHERE id = ?", (log,))
        ended = "SELECT parent FROM logs WHERE id = ? AND key IS NULL"
        while row := execute(ended, (log,)).fetchone():
            [shared] = execute("SELECT max(shared) FROM logs WHERE parent = ?", (log,)).fetchone()
            unshared, values = "FROM records WHERE log = ? AND position >= ?", (log, shared or 0)
            freed = f"SELECT coalesce(sum(length(data) + {RECORD_OVERHEAD}), 0) {unshared}"
            execute(f"UPDATE size SET bytes = bytes - ({freed})", values)
            execute(f"DELETE {unshared}", values)
            if shared is not None:
                return
            execute("DELETE FROM logs WHERE id = ?", (log,))
            log = row[0]

    def _empty_journal(self) -> None:
        """It still holds the pages as they were before."""
        self._execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


@contextmanager
def _transaction(connection: sqlite3.Connection, mode: str) -> Iterator[None]:
    connection.execute(f"BEGIN {mode}")
    with connection:
        yield


def _connect(folder: Path | None, lasting: bool) -> sqlite3.Connection:
    if folder is None:
        return _set_up("", lasting)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not lasting and folder.lstat().st_uid != os.geteuid():
        raise StoreError(f"{folder} belongs to another user")
    # Processes take turns, since SQLite does not wait for its lock when it changes the journal.
    turn = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)
        path = folder / FILE_NAME
        if not path.exists():
            path.touch(0o600)  # SQLite gives its other files the same mode.
        return _set_up(str(path), lasting)
    finally:
        os.close(turn)


def _set_up(path: str, lasting: bool) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
    try:
        [version] = connection.execute("PRAGMA user_version").fetchone()
        if version not in (0, _FORMAT_VERSION):
            raise StoreError(f"{path} has format {version}, which a later release wrote")
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON; "
            f"PRAGMA synchronous = {'NORMAL' if lasting else 'OFF'}"
        )
        if version == 0:
            connection.executescript(f"BEGIN IMMEDIATE; {_SCHEMA}; COMMIT")
    except BaseException:
        connection.close()
        raise
    return connection
