"""The load generator: a fixed list of requests, sent by a fixed number of clients."""

import asyncio
import gc
from collections.abc import Sequence

from benchmark.errors import BenchmarkError
from benchmark.exchange import Ask, Recording, Reply, Target, check_complete

_DEADLINE_SECONDS = 120


class Load:
    """Encodes before `run` and decodes after it, so that `run` only moves bytes."""

    def __init__(self, target: Target, asks: Sequence[Ask], clients: int) -> None:
        self._target = target
        self._asks = asks
        self._clients = clients
        self._unsent = enumerate([target.encode(ask) for ask in asks])
        self._recordings: dict[int, Recording] = {}

    async def run(self) -> None:
        # A collection in this process would show as the router's latency.
        gc.disable()
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS), asyncio.TaskGroup() as group:
                for _ in range(self._clients):
                    group.create_task(self._be_a_client())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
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

    async def _be_a_client(self) -> None:
        for number, request in self._unsent:
            self._recordings[number] = await self._target.send(self._asks[number], request)
