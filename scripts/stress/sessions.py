"""HTTP calls to a router."""

import aiohttp
from benchmark.errors import BenchmarkError
from benchmark.exchange import Recording

_HEADERS = {"Content-Type": "application/json"}


def open_session(url: str) -> aiohttp.ClientSession:
    # Accept-Encoding would invite a router to spend CPU on compression.
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        headers=_HEADERS,
        skip_auto_headers=["Accept-Encoding"],
    )


async def record(
    http: aiohttp.ClientSession, path: str, request: bytes, into: Recording | None = None
) -> Recording:
    recording = into or Recording()
    try:
        async with http.post(path, data=request) as response:
            if response.status != 200:
                raise BenchmarkError(f"{path} gave {response.status}: {await response.text()}")
            async for piece in response.content.iter_any():
                recording.add(piece)
    except aiohttp.ClientError as error:
        raise BenchmarkError(f"{path} failed: {error!r}") from error
    return recording
