"""Replays a trace against a running router, through its /generate route."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from functools import partial
from time import perf_counter

import aiohttp

from tokenway_pipeline.selection.placement import EXPLAIN_HEADER, ROUTE_HEADER
from tokenway_replay.results import Outcome, Result
from tokenway_replay.settings import ReplaySettings
from tokenway_replay.trace import Record, RequestFailedError, play, request_body

# Searched for, since parsing every event of a cumulative stream would load the client.
_CACHED_TOKENS = re.compile(rb'"cached_tokens": ?(\d+)')
_ERROR = re.compile(rb'^data: ?\{\s*"error".*', re.MULTILINE)
TenantHeaders = Mapping[str, Mapping[str, str]]  # by the tenant's name


async def replay_live(
    trace: Sequence[Record],
    url: str,
    settings: ReplaySettings,
    tenant_headers: TenantHeaders,
    unawaited: Container[str | None] = (),
) -> Result:
    headers = {"Content-Type": "application/json", EXPLAIN_HEADER: "1"}
    if settings.api_key:
        headers["Authorization"] = f"Bearer {settings.api_key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=3600),
        headers=headers,
    ) as http:
        send = partial(_send, http, url.rstrip("/") + "/generate", settings, tenant_headers)
        result = await play(url, trace, settings.rate * settings.speedup, send, unawaited)
    result.seconds *= settings.speedup
    return result


async def _send(
    http: aiohttp.ClientSession,
    url: str,
    settings: ReplaySettings,
    tenant_headers: TenantHeaders,
    record: Record,
) -> Outcome:
    body = request_body(record, settings.block_size, settings.model)
    own, sent = tenant_headers.get(record.tenant or ""), perf_counter()
    try:
        async with http.post(url, data=body, headers=own, allow_redirects=False) as response:
            if response.status != 200:
                text = (await response.text(errors="replace"))[:300]
                raise RequestFailedError(f"status {response.status}: {text!r}")
            first_token, cached = await _read_stream(response)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RequestFailedError(str(error) or repr(error)) from None
    times = [(moment - sent) * settings.speedup for moment in (first_token, perf_counter())]
    return Outcome(record.input_length, cached, times[0], times[1], _worker(response))


async def _read_stream(response: aiohttp.ClientResponse) -> tuple[float, int]:
    """When the first event came, and the cached tokens that the stream reported."""
    first_token, cached, rest = None, 0, b""
    async for data in response.content.iter_any():
        lines, _, rest = (rest + data).rpartition(b"\n")
        if first_token is None and b"data:" in lines:
            first_token = perf_counter()
        if error := _ERROR.search(lines):
            raise RequestFailedError(repr(error[0][:300].decode(errors="replace")))
        cached = max([cached, *map(int, _CACHED_TOKENS.findall(lines))])
    if first_token is None:
        raise RequestFailedError("the reply held no event")
    return first_token, cached


def _worker(response: aiohttp.ClientResponse) -> str | None:
    if ROUTE_HEADER not in response.headers:
        return None
    first, *_ = json.loads(response.headers[ROUTE_HEADER])
    return f"{first['worker']}@{first['dp_rank']}"
