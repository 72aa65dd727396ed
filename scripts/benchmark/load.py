"""The load generator: a fixed list of requests, sent by a fixed number of clients."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from benchmark.errors import BenchmarkError
from benchmark.exchange import Ask, Recording, Reply, Target, check_complete

T = TypeVar("T")

_DEADLINE_SECONDS = 120


async def share_out(work: Iterable[T], clients: int, do: Callable[[T], Awaitable[None]]) -> None:
    """Each client takes the next piece when it is free. The first failure stops them all."""
    remaining = iter(work)

    async def be_a_client() -> None:
        for piece in remaining:
            await do(piece)

    await together(*(be_a_client() for _ in range(clients)))


async def together(*jobs: Coroutine[Any, Any, None]) -> None:
    """The first failure cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class Load:
    """Encodes before `run` and decodes after it, so that `run` only moves bytes."""

    def __init__(self, target: Target, asks: Sequence[Ask], clients: int) -> None:
        self._target = target
        self._asks = asks
        self._clients = clients
        self._requests = [target.encode(ask) for ask in asks]
        self._recordings: dict[int, Recording] = {}

    async def run(self) -> None:
        # A collection in this process would show as the router's latency.
        gc.disable()
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                await share_out(range(len(self._asks)), self._clients, self._send)
        except TimeoutError:
            done = f"{len(self._recordings)} of {len(self._asks)} replies"
            raise BenchmarkError(f"only {done} came in {_DEADLINE_SECONDS} s") from None
        finally:
            gc.enable()

    def replies(self) -> list[Reply]:
        """In the order of the requests. Raises if one is incomplete."""
        replies = []
        for number, ask in enumerate(self._asks):
            replies.append(self._target.decode(ask, self._recordings[number]))
            check_complete(ask, replies[-1].content)
        return replies

    async def _send(self, number: int) -> None:
        ask, request = self._asks[number], self._requests[number]
        self._recordings[number] = await self._target.send(ask, request)
