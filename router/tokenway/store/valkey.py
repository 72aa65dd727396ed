"""The store in Valkey or Redis. `logs.lua` does the work there, in one round trip for a call."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from valkey import exceptions

from tokenway.peers.valkey_link import client_for
from tokenway_pipeline.ports.store import RECORD_OVERHEAD, Fork, StoreError, StoreFullError

_FORMAT_VERSION = 1
_TIMEOUT_SECONDS = 2.0
_MAX_CONNECTIONS = 16
_SWEEP_BATCH = 200
_FAILURES = (exceptions.ValkeyError, OSError)


class ValkeyStore:
    def __init__(self, url: str, namespace: str, max_bytes: int) -> None:
        self._client = client_for(url)
        self._script = self._client.register_script((files(__package__) / "logs.lua").read_text())
        prefix = f"tokenway:v{_FORMAT_VERSION}:{namespace}"
        self._keys = [f"{prefix}:logs", f"{prefix}:log-expiries"]
        self._max_bytes = max_bytes
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._is_used = False

    async def append(
        self,
        key: str,
        records: Sequence[bytes],
        seconds: float,
        fork: Fork | None = None,
        *,
        pinned: bool = False,
    ) -> int:
        if sum(len(record) + RECORD_OVERHEAD for record in records) > self._max_bytes:
            raise StoreFullError
        limits = math.ceil(seconds * 1000), self._max_bytes, int(pinned)
        length: int = await self._call("append", key, *limits, *(fork or ("", "")), *records)
        if length < 0:
            raise StoreFullError
        return length

    async def read(self, key: str, start: int = 0) -> list[bytes] | None:
        records: list[bytes] | None = await self._call("read", key, start)
        return records

    async def delete(self, key: str) -> bool:
        return bool(await self._call("delete", key))

    async def sweep(self) -> None:
        while self._is_used and await self._call("sweep", _SWEEP_BATCH) == _SWEEP_BATCH:
            pass

    async def close(self) -> None:
        with suppress(*_FAILURES):
            await self._client.aclose()

    async def _call(self, name: str, *arguments: str | bytes | int) -> Any:
        self._is_used = True
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), self._connections:
                return await self._script(self._keys, [name, RECORD_OVERHEAD, *arguments])
        except exceptions.OutOfMemoryError:
            raise StoreError("the server of --state-url is out of memory") from None
        except _FAILURES as error:
            # The client is told this, and the library's own words hold the server's address.
            raise StoreError(f"{type(error).__name__} from the server of --state-url") from None
