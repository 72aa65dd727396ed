"""The pipeline's way back to an HTTP client."""

import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

import msgspec
from aiohttp import HttpVersion11, web

from tokenway.api.responses import error_response
from tokenway_pipeline.errors import TokenwayError

logger = logging.getLogger(__name__)

WARNING_HEADER = "X-Tokenway-Warning"
_MAX_WARNINGS = 16
_MAX_WARNING_CHARS = 200


class HttpClient:
    """Events go straight to the socket. aiohttp's own writer would cost a task wake-up a token."""

    __slots__ = (
        "_body",
        "_chunked",
        "_drain",
        "_headers",
        "_protocol",
        "_request",
        "_transport",
        "_waiting",
    )

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._protocol = request.protocol
        self._headers: dict[str, str] = {}
        self._body = b""
        self._chunked = request.version >= HttpVersion11
        self._transport: asyncio.Transport | None = None  # set once a stream has begun
        self._waiting: list[Callable[[], None]] = []
        self._drain: asyncio.Task[None] | None = None

    def warn(self, warnings: Sequence[str]) -> None:
        shown = [_as_header_text(warning) for warning in warnings[:_MAX_WARNINGS]]
        for warning in shown:
            _log_once(self._request.path, warning)
        if len(warnings) > len(shown):
            shown.append(f"and {len(warnings) - len(shown)} more")
        self._headers[WARNING_HEADER] = "; ".join(shown)

    def send(self, body: bytes) -> None:
        self._body = body

    def stream(self, events: bytes) -> bool:
        data = b"%x\r\n%b\r\n" % (len(events), events) if self._chunked and events else events
        if self._transport is None:
            self._transport = self._request.transport
            data = self._stream_head() + data
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)
        return not self._protocol.writing_paused

    def when_drained(self, callback: Callable[[], None]) -> None:
        if not self._waiting:
            self._drain = asyncio.create_task(self._call_when_drained())
        self._waiting.append(callback)

    def response(self, error: TokenwayError | None) -> web.StreamResponse:
        """End the exchange. Once a stream has begun, an error is its last event."""
        if self._drain is not None:
            self._drain.cancel()
        if self._transport is None:
            if error is not None:
                response = error_response(error)
                response.headers.update(self._headers)
                return response
            headers = {"Content-Type": "application/json", **self._headers}
            return web.Response(body=self._body, headers=headers)
        if error is not None:
            self.stream(b"data: %b\n\n" % msgspec.json.encode(error.body()))
        if self._chunked and not self._transport.is_closing():
            self._transport.write(b"0\r\n\r\n")
        return _AlreadySent(keep_alive=self._stays_open())

    def _stream_head(self) -> bytes:
        lines = [
            "HTTP/1.1 200 OK",
            "Content-Type: text/event-stream; charset=utf-8",
            "Cache-Control: no-cache",
            "X-Accel-Buffering: no",
            *(["Transfer-Encoding: chunked"] if self._chunked else []),
            *([] if self._stays_open() else ["Connection: close"]),
            *(f"{name}: {value}" for name, value in self._headers.items()),
        ]
        return "\r\n".join([*lines, "", ""]).encode()

    def _stays_open(self) -> bool:
        return self._chunked and self._request.keep_alive

    async def _call_when_drained(self) -> None:
        with suppress(ConnectionError):
            await self._request.writer.drain()
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            callback()


class _AlreadySent(web.StreamResponse):
    """Tells aiohttp what to do with a connection on which the reply is complete."""

    def __init__(self, *, keep_alive: bool) -> None:
        super().__init__()
        self._stays_open = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._stays_open

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


def _as_header_text(warning: str) -> str:
    """Printable ASCII, since a warning can hold the name of a client's own field."""
    return json.dumps(warning)[1:-1].replace("\x7f", "\\u007f")[:_MAX_WARNING_CHARS]


@lru_cache(maxsize=1024)
def _log_once(route: str, warning: str) -> None:
    logger.warning("%s: %s", route, warning)
