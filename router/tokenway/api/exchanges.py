"""The inference requests that are open: kept alive while they wait, and awaited at shutdown."""

import asyncio

from tokenway.api.http_client import HttpClient


class OpenExchanges:
    def __init__(self) -> None:
        self.clients: set[HttpClient] = set()
        self.draining = False

    async def keep_alive(self, seconds: float) -> None:
        """One timer for all streams. A proxy closes a connection on which nothing moves."""
        while True:
            await asyncio.sleep(seconds / 2)
            for client in self.clients:
                client.comment_if_idle()

    async def until_closed(self) -> None:
        while self.clients:
            await asyncio.sleep(0.02)
