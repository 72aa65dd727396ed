"""One request to an HTTP worker, and which of its headers cross the router."""

import asyncio
import io
from collections.abc import Callable, Mapping, Sequence

import aiohttp

from tokenway.aiohttp_internals import push_body
from tokenway.descriptors import is_own_shortage
from tokenway_pipeline.base.errors import OwnFaultError, RelayedError, WorkerError
from tokenway_pipeline.ports.engine_http import RelayListener, RelayRequest

# An abort that overtakes its request is lost, so it is sent again until the reply ends.
_ABORT_AGAIN_SECONDS = 0.5
_LARGE_BODY_BYTES = 1 << 20
_LONGEST_ERROR_BYTES = 16 << 20

# They describe one connection, or a body that the router has decoded or changed.
_OWN = {
    *("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding"),
    *("upgrade", "content-length", "content-encoding"),
}
_NOT_TO_WORKERS = _OWN | {
    "host",
    "expect",
    "accept-encoding",
    "content-type",
    "proxy-authorization",
}
# The engines let every origin read their replies. Which may is the router's to say.
_CORS = {f"access-control-{n}" for n in ("allow-origin", "allow-credentials", "expose-headers")}
_NOT_TO_CLIENTS = _OWN | _CORS | {"date", "server", "vary", "x-request-id"}
_CREDENTIALS = {"authorization", "x-api-key"}


def connection_error(error: Exception) -> WorkerError:
    if isinstance(error, TimeoutError):
        return WorkerError(504, "the worker did not answer in time")
    if isinstance(error, aiohttp.ClientConnectorError) and is_own_shortage(error):
        return OwnFaultError(str(error))
    # A parser's error would quote the bytes that the worker sent.
    is_safe = isinstance(error, aiohttp.ClientConnectionError)
    return WorkerError(503, f"the worker failed: {error if is_safe else type(error).__name__}")


class RelayCall:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        request: RelayRequest,
        headers: Mapping[str, str],
        listener: RelayListener,
        send_aborts: Callable[[Sequence[str]], None] | None,
    ) -> None:
        """Without `send_aborts`, only a closed connection stops the worker."""
        self._abort_ids = request.abort_ids
        self._send_aborts = send_aborts
        self._listener = listener
        self._open = True
        self._next_abort: asyncio.TimerHandle | None = None
        self._socket: asyncio.Transport | None = None  # while the body is read
        self._task = asyncio.create_task(self._run(session, request, headers))

    def cancel(self) -> None:
        if self._open:
            self._open = False
            self._task.cancel()
            if self._send_aborts:  # SGLang notices a closed connection only now and then.
                self._send_aborts(self._abort_ids)

    def abort(self) -> None:
        loop = asyncio.get_running_loop()
        if self._next_abort:
            self._next_abort.cancel()
        if self._open and self._send_aborts:
            self._send_aborts(self._abort_ids)
            self._next_abort = loop.call_later(_ABORT_AGAIN_SECONDS, self.abort)
        elif self._open:
            self.cancel()
            loop.call_soon(self._listener.on_error, WorkerError(503, "the request was aborted"))

    def pause(self) -> None:
        if self._socket is not None and not self._socket.is_closing():
            self._socket.pause_reading()

    def resume(self) -> None:
        if self._socket is not None and not self._socket.is_closing():
            self._socket.resume_reading()

    async def _run(
        self, session: aiohttp.ClientSession, request: RelayRequest, headers: Mapping[str, str]
    ) -> None:
        body = request.body if len(request.body) < _LARGE_BODY_BYTES else io.BytesIO(request.body)
        failure = None
        try:
            async with session.post(
                request.path, data=body, headers=headers, allow_redirects=False
            ) as response:
                await self._read(response)
        except WorkerError as error:
            failure = error
        except (aiohttp.ClientError, OSError, ValueError) as error:
            failure = connection_error(error)
        if self._open:
            self._open = False
            self._listener.on_error(failure) if failure else self._listener.on_end()

    async def _read(self, response: aiohttp.ClientResponse) -> None:
        headers = for_client(response.headers)
        if response.status >= 300:
            content = bytearray()
            while len(content) < _LONGEST_ERROR_BYTES and (
                data := await response.content.readany()
            ):
                content += data
            raise RelayedError(response.status, bytes(content), headers)
        self._listener.on_head(
            response.status, headers, response.content_type == "text/event-stream"
        )
        self._socket = response.connection and response.connection.transport
        # The connection serves other requests after this one, so it must not stay paused.
        response.content.on_eof(self._let_go_of_socket)
        await push_body(response, self._take)

    def _take(self, data: bytes) -> None:
        if self._open:
            self._listener.on_data(data)

    def _let_go_of_socket(self) -> None:
        self.resume()
        self._socket = None


def for_worker(headers: Mapping[str, str], *, with_credentials: bool) -> dict[str, str]:
    left_out = _NOT_TO_WORKERS if with_credentials else _NOT_TO_WORKERS | _CREDENTIALS
    return _passing(headers, left_out) | {"Content-Type": "application/json"}


def for_client(headers: Mapping[str, str]) -> dict[str, str]:
    return _passing(headers, _NOT_TO_CLIENTS)


def _passing(headers: Mapping[str, str], left_out: set[str]) -> dict[str, str]:
    if options := headers.get("Connection"):  # It names more headers that are for one hop only.
        left_out = left_out.union(options.lower().replace(",", " ").split())
    # Bytes that are not UTF-8 arrive as surrogates, which cannot be written again.
    return {
        name: value
        for name, value in headers.items()
        if name.lower() not in left_out and value.replace("\t", " ").isprintable()
    }
