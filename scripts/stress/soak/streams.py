"""Holds many chat streams open, and measures the memory that each one takes in the router."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from benchmark import usage
from benchmark.errors import BenchmarkError
from benchmark.load import share_out
from benchmark.prompts import Prompts
from benchmark.servers import Router, start_router, start_simulator

from stress.holdings import Holdings, idle_holdings, read_holdings, settled_holdings
from stress.sessions import open_session
from stress.soak.chat import CHAT_PATH, chat_body

_WARM_UP_STREAMS = 20
_OPENING_AT_ONCE = 64
_DEADLINE_SECONDS = 240
# Slow enough for one simulator to feed them all.
_SIMULATOR_FLAGS = ("--decode-step-seconds", "5")


@dataclass(frozen=True, slots=True)
class HeldStreams:
    count: int
    idle_bytes: int
    held_bytes: int
    before: Holdings
    after: Holdings

    @property
    def bytes_each(self) -> float:
        return (self.held_bytes - self.idle_bytes) / self.count


async def hold_streams(router: Router, model: Path, prompts: Prompts, count: int) -> HeldStreams:
    async with (
        start_simulator(model, _SIMULATOR_FLAGS) as simulator,
        start_router(router, model, ["--worker-urls", simulator.url]) as server,
    ):
        async with _opened(server.url, prompts, _WARM_UP_STREAMS):
            pass
        before = await idle_holdings(server, [simulator])
        idle_bytes = usage.resident_bytes(server.process.pid)
        async with _opened(server.url, prompts, count) as streams:
            await _await_a_token_on_each(streams)
            held_bytes = usage.resident_bytes(server.process.pid)
            held = await read_holdings(server, [simulator])
            if (held.load, held.on_workers) != (count, count):
                raise BenchmarkError(f"{count} streams should be open, but found {held}")
        after = await settled_holdings(server, [simulator], before)
    return HeldStreams(count, idle_bytes, held_bytes, before, after)


@asynccontextmanager
async def _opened(
    url: str, prompts: Prompts, count: int
) -> AsyncIterator[list[aiohttp.ClientResponse]]:
    streams: list[aiohttp.ClientResponse] = []

    async def open_one(_: int) -> None:
        body = chat_body(prompts, max_tokens=1000, stream=True, stop=["\n\nUser:"])
        streams.append(response := await http.post(CHAT_PATH, data=body))
        if response.status != 200:
            raise BenchmarkError(f"a stream got {response.status}: {await response.text()}")

    async with open_session(url) as http:
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                await share_out(range(count), _OPENING_AT_ONCE, open_one)
                yield streams
        except (TimeoutError, aiohttp.ClientError) as error:
            raise BenchmarkError(f"with {len(streams)} streams open: {error!r}") from None
        finally:
            for stream in streams:
                stream.close()


async def _await_a_token_on_each(streams: list[aiohttp.ClientResponse]) -> None:
    """Proves that they are all alive at once."""
    for stream in streams:
        stream.content.read_nowait()
    for stream in streams:
        while b'"content"' not in (piece := await stream.content.readany()):
            if not piece:
                raise BenchmarkError("a stream ended while it was held")
