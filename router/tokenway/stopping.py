"""Turns signals into an orderly end."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from tokenway.config import RouterConfig


class Service(Protocol):
    """A router in this process, or the parent of several."""

    @property
    def url(self) -> str: ...

    async def is_ready(self) -> bool: ...

    async def drain(self, seconds: float | None) -> None:
        """Take no new request, and give the open ones this long to finish."""

    async def stop(self) -> None:
        """Abort the open requests."""


@contextmanager
def stop_signals() -> Iterator[asyncio.Queue[int]]:
    loop, received = asyncio.get_running_loop(), asyncio.Queue[int]()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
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
    if await signals.get() == signal.SIGTERM:
        draining = asyncio.create_task(router.drain(config.shutdown_grace_period_secs or None))
        impatience = asyncio.create_task(signals.get())
        await asyncio.wait([draining, impatience], return_when=asyncio.FIRST_COMPLETED)
        draining.cancel()
        impatience.cancel()
    await router.stop()
