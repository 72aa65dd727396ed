"""A router that is serving in this process, and how it ends."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

from tokenway.api.exchanges import OpenExchanges
from tokenway.api.listening import Listener
from tokenway.fleet.registry import Registry
from tokenway_pipeline.run import Pipeline

logger = logging.getLogger(__name__)

# At the end of the grace period, and after Ctrl-C, for the aborted requests' last words.
_FAREWELL_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Router:
    listener: Listener
    grpc_port: int | None
    metrics_url: str | None
    registry: Registry
    pipeline: Pipeline
    exchanges: OpenExchanges

    @property
    def url(self) -> str:
        return self.listener.url

    async def is_ready(self) -> bool:
        return self.registry.is_ready() and not self.exchanges.draining

    async def stop(self) -> None:
        self.pipeline.traffic.abort_all()
        await self.drain(_FAREWELL_SECONDS)

    async def drain(self, seconds: float | None) -> None:
        if not self.exchanges.draining:
            logger.info("finishing %d open requests", len(self.exchanges.clients))
        self.exchanges.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.exchanges.until_closed()
                await self.listener.until_flushed()
