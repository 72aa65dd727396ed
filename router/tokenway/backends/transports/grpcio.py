"""The reference transport, on grpc.aio. It also carries the unary control calls."""

import asyncio
import ssl
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic

import grpc
from grpc import StatusCode

from tokenway.backends.address import Endpoint
from tokenway.backends.transports.interface import (
    MAX_ATTEMPTS,
    MAX_HEADER_BYTES,
    MAX_MESSAGE_BYTES,
    TRANSPORT_CLOSED,
    Listener,
    Metadata,
    Stream,
    listener_failure,
    report_close,
)
from tokenway.config.tls import ClientPem

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_metadata_size": MAX_HEADER_BYTES,
    "grpc.enable_http_proxy": 0,
    "grpc.service_config_disable_resolution": 1,
    # In the shared pool, a new transport would inherit the back-off of an old one.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 800,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # A default server hangs up on pings less than five minutes apart while it sends nothing.
    "grpc.keepalive_time_ms": 310_000,
    # Probing grows every stream's window to megabytes, which a paused call would then hold.
    "grpc.http2.bdp_probe": 0,
}

# A server at its stream limit can refuse a call, and grpcio tells us so only in words.
_REFUSED_STREAM = "RST_STREAM with error code 7)"
_PAUSE_AFTER_REFUSAL = 0.01
# For the reason in http2/resets.py. grpcio cannot tell how far the server has read.
_HELD_CANCEL_SECONDS = 1.0

_StartCall = Callable[[], "grpc.aio.UnaryStreamCall[bytes, bytes]"]


class GrpcioTransport:
    """Calls through one grpc.aio channel, with a task for each open call."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._current: grpc.aio.Channel | None = None
        self._pem: ClientPem | None = None  # of that channel
        self._retired: dict[grpc.aio.Channel, asyncio.Task[None]] = {}
        self._last_deadline = 0.0  # of the unary calls so far
        self._readers: dict[asyncio.Task[None], _GrpcioStream] = {}
        self._closed = False

    def open(
        self, method: str, request: bytes, listener: Listener, metadata: Metadata = ()
    ) -> Stream:
        stream = _GrpcioStream(listener)
        if self._closed:
            asyncio.get_running_loop().call_soon(stream.end, *TRANSPORT_CLOSED)
            return stream
        start: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(method)
        reader = stream.start(partial(start, request, metadata=self._endpoint.metadata + metadata))
        self._readers[reader] = stream
        reader.add_done_callback(self._readers.pop)
        return stream

    async def call(self, method: str, request: bytes, timeout: float) -> bytes:
        """Make a unary call. Every failure is a `grpc.aio.AioRpcError`."""
        if self._closed:
            raise _closed_error()
        start: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(method)
        self._last_deadline = max(self._last_deadline, monotonic() + timeout)
        try:
            return await start(request, timeout=timeout, metadata=self._endpoint.metadata)
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, which must not look like the caller's own end.
            task = asyncio.current_task()
            if task is not None and not task.cancelling():
                raise _closed_error() from None
            raise

    async def close(self) -> None:
        self._closed = True
        for stream in self._readers.values():
            asyncio.get_running_loop().call_soon(stream.end, *TRANSPORT_CLOSED)
        if self._readers:
            await asyncio.wait(self._readers)
        for channel, closing in list(self._retired.items()):
            closing.cancel()
            await channel.close()
        if self._current:
            await self._current.close()

    @property
    def _channel(self) -> grpc.aio.Channel:
        """Made on first use, since a channel belongs to the loop that is running then. It keeps
        its certificates for life, so new ones take a new channel."""
        pem = self._endpoint.tls.pem if self._endpoint.tls else None
        if self._current is None or pem != self._pem:
            old, self._current, self._pem = self._current, self._open_channel(pem), pem
            if old:
                closing = self._close_after(old, list(self._readers), self._last_deadline)
                self._retired[old] = asyncio.create_task(closing)
        return self._current

    async def _close_after(
        self, channel: grpc.aio.Channel, readers: list[asyncio.Task[None]], deadline: float
    ) -> None:
        if readers:
            await asyncio.wait(readers)
        await asyncio.sleep(deadline - monotonic())
        await channel.close()
        del self._retired[channel]

    def _open_channel(self, pem: ClientPem | None) -> grpc.aio.Channel:
        # Despite its name, this option is the time that one attempt to connect may take.
        patience = {"grpc.min_reconnect_backoff_ms": round(self._endpoint.connect_timeout * 1000)}
        options = list((_CHANNEL_OPTIONS | patience).items())
        target = f"dns:///{self._endpoint.authority}"
        if pem is None:
            return grpc.aio.insecure_channel(target, options)
        return grpc.aio.secure_channel(target, _credentials(pem), options)


class _GrpcioStream:
    __slots__ = ("_answered", "_flowing", "_is_sent", "_listener", "_reader")

    def __init__(self, listener: Listener) -> None:
        self._listener: Listener | None = listener
        self._reader: asyncio.Task[None] | None = None
        self._answered = self._is_sent = False
        self._flowing = asyncio.Event()
        self._flowing.set()

    def start(self, start_call: _StartCall) -> asyncio.Task[None]:
        self._reader = asyncio.create_task(self._run(start_call))
        return self._reader

    def cancel(self) -> None:
        if self._answered or not self._is_sent:
            self._close()
        elif self._listener is not None:
            self._listener = None
            asyncio.get_running_loop().call_later(_HELD_CANCEL_SECONDS, self._close)

    def _close(self) -> None:
        self._listener = None
        if self._reader is not None:
            self._reader.cancel()
            self._reader = None

    def pause(self) -> None:
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    def end(self, code: StatusCode, details: str) -> None:
        listener = self._listener
        self._close()
        if listener is not None:
            report_close(listener, code, details)

    async def _run(self, start_call: _StartCall) -> None:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            call, self._is_sent = start_call(), True
            try:
                self.end(*await self._read(call))
                return
            except grpc.aio.AioRpcError as error:
                details = error.details() or ""
                is_over = self._answered or self._listener is None or attempt == MAX_ATTEMPTS
                if is_over or _REFUSED_STREAM not in details:
                    self.end(error.code(), details)
                    return
            finally:
                call.cancel()
            self._is_sent = False
            await asyncio.sleep(_PAUSE_AFTER_REFUSAL * attempt)

    async def _read(self, call: "grpc.aio.UnaryStreamCall[bytes, bytes]") -> tuple[StatusCode, str]:
        while isinstance(message := await call.read(), bytes):
            if self._listener is None:
                return StatusCode.CANCELLED, ""
            self._answered = True
            try:
                self._listener.on_message(message)
            except Exception as error:
                return listener_failure(error)
            await self._flowing.wait()
        return await call.code(), await call.details() or ""


def _closed_error() -> grpc.aio.AioRpcError:
    code, details = TRANSPORT_CLOSED
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details, "")


def _credentials(pem: ClientPem) -> grpc.ChannelCredentials:
    roots = pem.authorities.encode() or None
    # Left alone, grpcio trusts a list of its own rather than the system's.
    if not roots and (system := ssl.get_default_verify_paths().cafile):
        roots = Path(system).read_bytes()
    if not pem.pair:
        return grpc.ssl_channel_credentials(roots)
    return grpc.ssl_channel_credentials(roots, pem.pair.key, pem.pair.chain)
