"""The inference requests that are open: kept alive while they wait, and awaited at shutdown."""

import asyncio
from collections.abc import Mapping
from typing import Protocol, TypeVar

from tokenway_pipeline.errors import TokenwayError
from tokenway_pipeline.ports import Client

Response_co = TypeVar("Response_co", covariant=True)


class Exchange(Client, Protocol[Response_co]):
    """One request and the way back, as a door presents them."""

    headers: Mapping[str, str]  # the request's, looked up without regard to case
    status: int  # the reply's, in HTTP's numbers, unless it ends in an error

    def identify(self, request_id: str) -> None:
        """Put this id in the reply's headers."""

    async def read(self) -> bytes:
        """The request as JSON. Raises a `TokenwayError` if it cannot be had."""

    def comment_if_idle(self) -> None:
        """Called twice in each keep-alive period."""

    async def respond(self, error: TokenwayError | None) -> Response_co:
        """End the exchange. A failure is returned in the door's own form, not raised."""


class OpenExchanges:
    def __init__(self) -> None:
        self.clients: set[Exchange[object]] = set()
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
