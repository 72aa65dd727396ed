"""Sends work straight to HTTP simulators, which take the same bytes as a router."""

from collections.abc import Sequence
from itertools import cycle

import aiohttp

from benchmark.errors import BenchmarkError
from benchmark.exchange import Ask, Recording
from benchmark.servers import Server
from benchmark.through_router import RouterTarget


class DirectHttpTarget:
    def __init__(self, simulators: Sequence[Server]) -> None:
        self._urls = [each.url for each in simulators]
        self._targets = [RouterTarget(each.port) for each in simulators]
        self._turns = cycle(self._targets)
        self.encode, self.decode = self._targets[0].encode, self._targets[0].decode

    async def aclose(self) -> None:
        for target in self._targets:
            await target.aclose()

    async def flush_caches(self) -> None:
        for url in self._urls:
            async with aiohttp.request("POST", f"{url}/flush_cache?timeout=5") as response:
                if response.status != 200:
                    raise BenchmarkError("requests were left running on a simulator")

    async def send(self, ask: Ask, request: bytes) -> Recording:
        target = next(self._turns) if ask.worker is None else self._targets[ask.worker]
        return await target.send(ask, request)
