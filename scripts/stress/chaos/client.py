"""Sends one of the mixed requests, and either reads the reply or hangs up."""

import asyncio
from contextlib import suppress

import aiohttp
import msgspec
from benchmark.errors import BenchmarkError
from benchmark.replies import stream_chunks

from stress.chaos.mix import Case
from stress.chaos.transcript import Transcript, transcribe
from stress.sessions import record

# Several times the longest fault, so that a router may also just wait for a frozen worker.
_PATIENCE_SECONDS = 20


async def ask(http: aiohttp.ClientSession, case: Case) -> Transcript | str:
    """The reply, or why there was none."""
    stream = case.body["stream"]
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            recording = await record(http, case.path, msgspec.json.encode(case.body))
    except TimeoutError:
        return f"no end after {_PATIENCE_SECONDS} s"
    except BenchmarkError as error:
        return str(error)
    try:
        if stream:
            chunks = [chunk for _, chunk in stream_chunks(recording)]
        else:
            chunks = [msgspec.json.decode(recording.body)]
        return transcribe(case.path, chunks, stream=stream)
    except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
        return f"{error}; the reply ends {recording.body[-200:]!r}"


async def hang_up(http: aiohttp.ClientSession, case: Case, after_seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(after_seconds):
            await ask(http, case)
