"""The pipeline's way back to an HTTP client."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from aiohttp import HttpVersion11, web

from tokenway.api.responses import as_client_error, error_event, error_response
from tokenway.api.warnings import warning_headers
from tokenway.observability.request_ids import REQUEST_ID_HEADER
from tokenway_pipeline.errors import TokenwayError

_ONE_WRITE_BYTES = 1 << 20


class HttpClient:
    """Events go straight to the socket. aiohttp's own writer would cost a task wake-up a token."""

    __slots__ = (
        "_body",
        "_chunked",
        "_drain",
        "_has_ended",
        "_headers",
        "_idle_rounds",
        "_length",
        "_protocol",
        "_request",
        "_transport",
        "_waiting",
        "headers",
        "status",
    )

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._protocol = request.protocol
        self.headers: Mapping[str, str] = request.headers
        self.status = 200
        self._headers: dict[str, str] = {"Content-Type": "application/json"}
        self._body: bytes | Iterator[bytes] = b""
        self._length: int | None = None
        self._chunked = request.version >= HttpVersion11
        self._transport: asyncio.Transport | None = None  # set once a stream has begun
        self._idle_rounds: int | None = None  # None unless a stream is expected
        self._has_ended = False
        self._waiting: list[Callable[[], None]] = []
        self._drain: asyncio.Task[None] | None = None

    def identify(self, request_id: str) -> None:
        self._headers[REQUEST_ID_HEADER] = request_id

    async def read(self) -> bytes:
        """Taken as JSON whatever the content type says, since `curl -d` calls it a form."""
        try:
            return await self._request.read()
        except Exception as error:
            raise as_client_error(error, self._request) from None

    def own_shape(self, prepared: object) -> None:
        """The pipeline's shapes are this door's."""

    def warn(self, warnings: Sequence[str]) -> None:
        self._headers |= warning_headers(self._request.path, warnings)

    def set_head(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self._headers |= {name.title(): value for name, value in headers.items()}

    def send(self, body: bytes | Iterator[bytes], length: int | None = None) -> None:
        is_small = not isinstance(body, bytes) and length is not None and length < _ONE_WRITE_BYTES
        self._body = b"".join(body) if is_small else body  # type: ignore[arg-type]
        self._length = length

    def expect_stream(self) -> None:
        self._idle_rounds = 0

    def stream(self, events: bytes, ending: bytes = b"") -> bool:
        self._idle_rounds = 0
        data = b"%x\r\n%b\r\n" % (len(events), events) if self._chunked and events else events
        transport = self._transport
        if transport is None:
            transport = self._transport = self._request.transport
            data = self._stream_head() + data
        if transport is None or transport.is_closing():
            return True
        transport.write(data + ending)
        return not self._protocol.writing_paused

    def end_stream(self, events: bytes) -> None:
        self.stream(events, b"0\r\n\r\n" if self._chunked else b"")
        self._has_ended, self._idle_rounds = True, None

    def comment_if_idle(self) -> None:
        if self._idle_rounds is not None and not self._protocol.writing_paused:
            self._idle_rounds += 1
            if self._idle_rounds > 1:
                self.stream(b": keep-alive\n\n")

    def when_drained(self, callback: Callable[[], None]) -> None:
        if not self._waiting:
            self._drain = asyncio.create_task(self._call_when_drained())
        self._waiting.append(callback)

    async def respond(self, error: TokenwayError | None) -> web.StreamResponse:
        """End the exchange. Once a stream has begun, an error is its last event."""
        if self._drain is not None:
            self._drain.cancel()
        if self._transport is not None:
            return self._close_stream(error)
        self._idle_rounds = None
        if error is not None:
            return error_response(error, self._headers)
        if isinstance(self._body, bytes):
            return web.Response(body=self._body, status=self.status, headers=self._headers)
        response = web.StreamResponse(status=self.status, headers=self._headers)
        response.content_length = self._length
        await response.prepare(self._request)
        try:
            for piece in filter(None, self._body):
                await response.write(piece)
                await asyncio.sleep(0)  # A client that reads fast must not hold up the others.
        except (ConnectionError, ValueError):  # The client left, or a tensor could not be decoded.
            if self._request.transport is not None:
                self._request.transport.abort()
        return response

    def _close_stream(self, error: TokenwayError | None) -> web.StreamResponse:
        if error is not None:
            self.end_stream(error_event(error))
        elif self._body:  # A worker answered whole, after a comment had opened the stream.
            body = self._body if isinstance(self._body, bytes) else b"".join(self._body)
            self.end_stream(b"data: %b\n\n" % body.replace(b"\n", b" ").replace(b"\r", b" "))
        elif not self._has_ended:
            self.end_stream(b"")
        return _AlreadySent(keep_alive=self._stays_open())

    def _stream_head(self) -> bytes:
        headers = {
            **self._headers,
            "Content-Type": "text/event-stream; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
        if self._chunked:
            headers["Transfer-Encoding"] = "chunked"
        if not self._stays_open():
            headers["Connection"] = "close"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"HTTP/1.1 200 OK\r\n{lines}\r\n".encode()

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
