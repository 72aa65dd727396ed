"""A running router, and how signals have it reload or bring it to an orderly end."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from tokenway.api.exchanges import OpenExchanges
from tokenway.api.http.listening import Listener
from tokenway.config import RouterConfig
from tokenway.fleet.registry import Registry
from tokenway_pipeline.run import Pipeline

logger = logging.getLogger(__name__)

# At the end of the grace period, and after Ctrl-C, for the aborted requests' last words.
_FAREWELL_SECONDS = 2.0


class Service(Protocol):
    """A router in this process, or the parent of several."""

    @property
    def url(self) -> str: ...

    @property
    def reload(self) -> Callable[[], object]:
        """Has the files read again."""

    async def is_ready(self) -> bool: ...

    async def drain(self, seconds: float | None) -> None:
        """Take no new request, and give the open ones this long to finish."""

    async def stop(self) -> None:
        """Abort the open requests."""


@dataclass(frozen=True, slots=True)
class Router:
    """One that serves in this process."""

    listener: Listener
    grpc_port: int | None
    metrics_url: str | None
    registry: Registry
    pipeline: Pipeline
    exchanges: OpenExchanges
    reload: Callable[[], object]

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


@contextmanager
def catch_signals() -> Iterator[asyncio.Queue[int]]:
    loop, received = asyncio.get_running_loop(), asyncio.Queue[int]()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    for number in signals:
        loop.add_signal_handler(number, received.put_nowait, number)
    try:
        yield received
    finally:
        for number in signals:
            loop.remove_signal_handler(number)


async def serve_until_signalled(
    router: Service, signals: asyncio.Queue[int], config: RouterConfig
) -> None:
    """SIGTERM lets open requests finish. Ctrl-C, or a second signal, aborts them at once."""

    async def next_stop() -> int:
        while (number := await signals.get()) == signal.SIGHUP:
            router.reload()
        return number

    if await next_stop() == signal.SIGTERM:
        draining = asyncio.create_task(router.drain(config.shutdown_grace_period_secs or None))
        impatience = asyncio.create_task(next_stop())
        await asyncio.wait([draining, impatience], return_when=asyncio.FIRST_COMPLETED)
        draining.cancel()
        impatience.cancel()
    await router.stop()
