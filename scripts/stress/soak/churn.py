"""Sends many short requests, some of which end badly, and reads the router's memory on the way."""

import asyncio
import sys
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp
from benchmark import usage
from benchmark.errors import BenchmarkError
from benchmark.load import share_out
from benchmark.prompts import Prompts
from benchmark.servers import Router, start_router, start_simulator

from stress.holdings import Holdings, idle_holdings, settled_holdings
from stress.sessions import open_session
from stress.soak.chat import CHAT_PATH, chat_body

_CLIENTS = 32
_READINGS = 10
_PATIENCE_SECONDS = 30


@dataclass(frozen=True, slots=True)
class _Kind:
    fields: dict[str, Any]
    status: int = 200
    hangs_up: bool = False


def _steered(**controls: object) -> dict[str, Any]:
    return {"custom_params": {"simulator": controls}}


_HUNDRED_REQUESTS = (
    *[_Kind({})] * 85,
    *[_Kind({"stream": True})] * 10,
    *[_Kind({"stream": True, **_steered(step_seconds=5)}, hangs_up=True)] * 2,
    _Kind({"temperature": -1}, status=400),
    _Kind(_steered(fault={"kind": "refuse", "code": "INVALID_ARGUMENT"}), status=400),
    # The rest of the reply is too short for the fault, so the resumed request succeeds.
    _Kind({"stream": True, **_steered(fault={"kind": "fail", "after_tokens": 3})}),
)


@dataclass(frozen=True, slots=True)
class Churn:
    readings: list[tuple[int, int]]
    """Requests so far, and resident bytes."""
    before: Holdings
    after: Holdings

    @property
    def late_growth(self) -> float:
        """Over the second half, as a share. The first half fills the caches."""
        return self.readings[-1][1] / self.readings[len(self.readings) // 2][1] - 1


async def churn(router: Router, model: Path, prompts: Prompts, requests: int) -> Churn:
    async with (
        start_simulator(model) as first,
        start_simulator(model) as second,
        start_router(router, model, ["--worker-urls", first.url, second.url]) as server,
    ):
        async with open_session(server.url) as http:
            await share_out(range(len(_HUNDRED_REQUESTS)), _CLIENTS, partial(_send, http, prompts))
        before = await idle_holdings(server, [first, second])
        readings = [(0, usage.resident_bytes(server.process.pid))]
        async with open_session(server.url) as http:
            for start, end in pairwise(requests * n // _READINGS for n in range(_READINGS + 1)):
                await share_out(range(start, end), _CLIENTS, partial(_send, http, prompts))
                readings.append((end, usage.resident_bytes(server.process.pid)))
                print(f"{end:,} requests: {readings[-1][1] / 1e6:.1f} MB", file=sys.stderr)
        return Churn(readings, before, await settled_holdings(server, [first, second], before))


async def _send(http: aiohttp.ClientSession, prompts: Prompts, number: int) -> None:
    kind = _HUNDRED_REQUESTS[number % len(_HUNDRED_REQUESTS)]
    body = chat_body(prompts, max_tokens=4, **kind.fields)
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS), http.post(CHAT_PATH, data=body) as response:
            if kind.hangs_up and response.status == kind.status:
                return response.close()
            reply = await response.read()
    except (TimeoutError, aiohttp.ClientError) as error:
        raise BenchmarkError(f"request {number} failed: {error!r}") from None
    if response.status != kind.status or (b'"length"' in reply) != (kind.status == 200):
        raise BenchmarkError(f"{kind} got {response.status}: {reply[-300:]!r}")
    return None
