"""The router's store: SQLite for one router and its processes, Valkey for replicas."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Protocol

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.store.sqlite import SqliteStore
from tokenway_pipeline.ports.store import Store, StoreError

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 30.0


class _OwnStore(Store, Protocol):
    async def sweep(self) -> None:
        """Erase what has expired. No read finds it meanwhile."""

    async def close(self) -> None: ...


@asynccontextmanager
async def open_store(config: RouterConfig, router: str | None = None) -> AsyncIterator[Store]:
    """`router` is the name of the router, if this process is one of several."""
    max_bytes = int(config.store_max_mb * 1e6)
    store: _OwnStore
    async with AsyncExitStack() as stack:
        if config.state_url:
            from tokenway.store.valkey import ValkeyStore

            store = ValkeyStore(config.state_url, config.state_namespace, max_bytes)
        elif config.state_dir:
            store = SqliteStore(Path(config.state_dir).expanduser(), max_bytes)
        elif router:
            store = SqliteStore(_temporary_folder(router), max_bytes, lasting=False)
            stack.callback(_remove_if_orphaned, router, os.getppid())
        else:
            store = SqliteStore(None, max_bytes, lasting=False)
        stack.push_async_callback(store.close)
        if config.state_dir and isinstance(store, SqliteStore):
            try:
                await store.open()
            except StoreError as error:
                raise ConfigError(f"--state-dir: {error.message}") from None
        stack.callback(asyncio.create_task(_keep_swept(store)).cancel)
        yield store


def remove_temporary_store(router: str) -> None:
    """For the parent of several processes, once they have ended."""
    shutil.rmtree(_temporary_folder(router), ignore_errors=True)


def _temporary_folder(router: str) -> Path:
    return Path(tempfile.gettempdir(), f"tokenway-store-{router}")


def _remove_if_orphaned(router: str, parent: int) -> None:
    """A parent that was killed could not do it."""
    if os.getppid() != parent:
        remove_temporary_store(router)


async def _keep_swept(store: _OwnStore) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        try:
            await store.sweep()
        except StoreError as error:
            logger.warning("expired records are not yet erased: %s", error.message)
