"""One HTTP request and its reply: the pipeline's way back to its client."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from aiohttp import HttpVersion11, web

from tokenway.aiohttp_internals import body_if_arrived, write_state
from tokenway.api.http.bodies import as_client_error, error_response, read_bytes
from tokenway.api.http.cors import CORS_HEADERS
from tokenway.api.http.wire import Wire, WriteBatch, in_turns, send_whole
from tokenway.api.uploads import Uploads
from tokenway.api.warnings import warning_headers
from tokenway.observability.logs import REQUEST_ID_HEADER
from tokenway_pipeline.base.errors import RelayedError, TokenwayError
from tokenway_pipeline.base.lazy_bytes import ReplyBytes
from tokenway_pipeline.dialects.dialect import Dialect

_ONE_WRITE_BYTES = 1 << 20
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class HttpExchange:
    __slots__ = (
        "_batch",
        "_body",
        "_headers",
        "_idle_rounds",
        "_last_events",
        "_length",
        "_request",
        "_wire",
        "dialect",
        "headers",
        "status",
    )

    def __init__(self, request: web.Request, dialect: Dialect[Any], batch: WriteBatch) -> None:
        self._request = request
        self.dialect = dialect
        self._batch = batch
        self.headers: Mapping[str, str] = request.headers
        self.status = 200
        self._headers: dict[str, str] = {"Content-Type": "application/json", **CORS_HEADERS.get()}
        self._body: bytes | Iterator[bytes] = b""
        self._length: int | None = None
        self._wire: Wire | None = None  # set once a stream has begun
        self._idle_rounds: int | None = None  # None unless a stream is expected
        self._last_events: ReplyBytes = b""

    def identify(self, request_id: str) -> None:
        self._headers[REQUEST_ID_HEADER] = request_id

    async def read(self, uploads: Uploads) -> bytes:
        """Taken as JSON whatever the content type says, since `curl -d` calls it a form."""
        request = self._request
        try:
            return body_if_arrived(request) or await read_bytes(request, uploads)
        except Exception as error:
            raise as_client_error(error, request) from None

    def begin(self, reply_id: str, warnings: Sequence[str], *, is_stream: bool) -> None:
        if warnings:
            self._headers |= warning_headers(self._request.path, warnings)
        if is_stream:
            self._idle_rounds = 0

    def set_head(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self._headers |= {name.title(): value for name, value in headers.items()}

    def send(self, body: bytes | Iterator[bytes], length: int | None = None) -> None:
        is_small = not isinstance(body, bytes) and length is not None and length < _ONE_WRITE_BYTES
        self._body = b"".join(body) if is_small else body  # type: ignore[arg-type]
        self._length = length

    def stream(self, events: ReplyBytes) -> bool:
        self._idle_rounds = 0
        return (self._wire or self._open_stream()).write(events)

    def end_stream(self, events: ReplyBytes) -> None:
        self._last_events = events
        self._wire = self._wire or self._open_stream()

    def fail_stream(self, events: bytes) -> None:
        self._last_events = events

    def comment_if_idle(self) -> None:
        if self._idle_rounds is not None and not write_state(self._request).writing_paused:
            self._idle_rounds += 1
            if self._idle_rounds > 1:
                self.stream(self.dialect.keep_alive)

    def when_drained(self, callback: Callable[[], None]) -> None:
        (self._wire or self._open_stream()).when_drained(callback)

    async def respond(self, error: TokenwayError | None) -> web.StreamResponse:
        """End the exchange. Once a stream has begun, an error is its last event."""
        self._idle_rounds = None
        if self._wire is not None:
            return await self._wire.close(self._closing_events(error))
        if error is not None:
            return error_response(error, self._headers, self.dialect)
        if not isinstance(self._body, bytes):
            return await self._send_in_pieces(self._body)
        if self.status == 200 and self._request.version >= HttpVersion11:
            return send_whole(self._request, self._headers, self._body)
        return web.Response(body=self._body, status=self.status, headers=self._headers)

    def _open_stream(self) -> Wire:
        self._wire = Wire(self._request, self._headers | _STREAM_HEADERS, self._batch)
        return self._wire

    def _closing_events(self, error: TokenwayError | None) -> ReplyBytes:
        if isinstance(error, RelayedError):
            words = error.content.decode(errors="replace")
            error = TokenwayError(error.status, words, code=error.code)
        if error is not None:
            return self._last_events or self.dialect.error(error, in_stream=True)
        if not self._body:
            return self._last_events
        # A worker answered whole, after a comment had opened the stream.
        body = self._body if isinstance(self._body, bytes) else b"".join(self._body)
        return b"data: %b\n\n" % body.replace(b"\n", b" ").replace(b"\r", b" ")

    async def _send_in_pieces(self, pieces: Iterator[bytes]) -> web.StreamResponse:
        response = web.StreamResponse(status=self.status, headers=self._headers)
        response.content_length = self._length
        await response.prepare(self._request)
        try:
            async for piece in in_turns(pieces):
                await response.write(piece)
        except (ConnectionError, ValueError):  # The client left, or a tensor could not be decoded.
            if self._request.transport is not None:
                self._request.transport.abort()
        return response
