"""Reads the files again when they change, and on SIGHUP. See docs/reloading.md.

Only a router's top process reads them, and on a thread. It compares their bytes, so it does not
matter how they were replaced, or on what file system.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.config.sources.rereading import ConfigFile, digest_of
from tokenway.observability.collectors import Counter
from tokenway.server.listed_workers import WORKER_FIELDS, read_worker_list
from tokenway.server.live_settings import FileSettings, LiveSettings

logger = logging.getLogger(__name__)

# A changed file is read once two looks have found it the same, since it may be half written.
_LOOK_SECONDS = 1.0
# What was read counts only if the file is still the same this much later.
_CONFIRM_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class _Source:
    """Files that are good or bad together."""

    name: str  # in the metrics
    paths: list[str]
    read: Callable[[], Any]
    is_asked_for: asyncio.Event = field(default_factory=asyncio.Event)


class Reloader:
    def __init__(self, config: RouterConfig, file: ConfigFile | None) -> None:
        self._config = config
        self._first_file = file
        sources = [
            _Source("tenants", _given(config.tenants_file), config.read_tenants),
            _Source(
                "server_tls",
                _given(config.server_cert_path, config.server_key_path),
                config.read_server_tls,
            ),
            _Source(
                "worker_tls",
                _given(*config.ca_cert_paths, config.client_cert_path, config.client_key_path),
                config.read_worker_tls,
            ),
        ]
        # Before they are read, so that a change in between is noticed.
        found = {source.name: digest_of(source.paths) for source in sources if source.paths}
        values, workers = {source.name: source.read() for source in sources}, {}
        if file:
            sources.append(_Source("config", [file.path], file.read_again))
            found["config"] = file.digest
            workers = read_worker_list(file, {}, has_pairs=config.pd_disaggregation)
        digests = {name: digest for name, digest in found.items() if digest}
        self._sources = [source for source in sources if source.name in digests]
        self.live = LiveSettings(config, FileSettings(**values, workers=workers, digests=digests))
        self.failures = Counter(
            "tokenway_reload_failures", "Changed files that were not used.", "file", known=digests
        )

    def reload(self) -> None:
        """Has every file read at once, changed or not."""
        if not self._sources:
            logger.info("there is no file to read again")
        for source in self._sources:
            source.is_asked_for.set()

    async def run(self) -> None:
        await asyncio.gather(*map(self._watch, self._sources))

    async def _watch(self, source: _Source) -> None:
        seen: str | None = self.live.current.digests[source.name]
        tried = seen
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await source.is_asked_for.wait()
            was_asked_for = source.is_asked_for.is_set()
            source.is_asked_for.clear()
            before, seen = seen, await asyncio.to_thread(digest_of, source.paths)
            if (was_asked_for or before == seen != tried) and await self._try(source, seen):
                tried = seen

    async def _try(self, source: _Source, digest: str | None) -> bool:
        """False if the files changed meanwhile."""
        reading = asyncio.to_thread(source.read)
        [outcome] = await asyncio.gather(reading, return_exceptions=True)
        await asyncio.sleep(_CONFIRM_SECONDS)
        if await asyncio.to_thread(digest_of, source.paths) != digest:
            return False
        files = ", ".join(source.paths)
        try:
            self._use(source.name, outcome, digest or "")
        except Exception as error:
            # The words of any other error could quote a key.
            cause = error if isinstance(error, ConfigError) else type(error).__name__
            self.failures.counts[source.name] += 1
            logger.error("%s not reloaded, so the earlier settings stay: %s", files, cause)
        else:
            logger.info("reloaded %s (digest %s)", files, digest)
        return True

    def _use(self, name: str, outcome: Any, digest: str) -> None:
        if isinstance(outcome, BaseException):
            raise outcome
        current, changes = self.live.current, {name: outcome}
        if isinstance(outcome, ConfigFile):
            self._name_what_has_no_effect(outcome)
            has_pairs = self._config.pd_disaggregation
            changes = {"workers": read_worker_list(outcome, current.workers, has_pairs=has_pairs)}
        self.live.replace(replace(current, digests=current.digests | {name: digest}, **changes))

    def _name_what_has_no_effect(self, file: ConfigFile) -> None:
        changed = file.differences(self._first_file or file)
        if names := [name for name in changed if name in file.overridden]:
            cause = "has no effect, since a flag or a variable wins over the file"
            logger.warning("%s: the change to %s %s", file.path, ", ".join(names), cause)
        if names := [name for name in changed if name not in (*names, *WORKER_FIELDS)]:
            logger.warning("%s: the change to %s needs a restart", file.path, ", ".join(names))


def _given(*paths: str | None) -> list[str]:
    return [path for path in paths if path]
