"""The client's side of one HTTP/2 connection, as a state machine with no I/O in it."""

from collections.abc import Callable
from typing import Protocol

from grpc import StatusCode

from tokenway.backends.transports.http2 import frames
from tokenway.backends.transports.http2.call import MESSAGE_PREFIX, Call, unpack_prefix
from tokenway.backends.transports.http2.frames import (
    ACK,
    DEFAULT_FRAME_SIZE,
    END_HEADERS,
    END_STREAM,
    MAX_INT31,
    PADDED,
    ErrorCode,
    ProtocolError,
    Setting,
    frame,
    require_size,
)
from tokenway.backends.transports.http2.headers import ResponseDecoder
from tokenway.backends.transports.http2.resets import HeldResets, reset_frame
from tokenway.backends.transports.http2.uploads import Uploads
from tokenway.backends.transports.interface import MAX_HEADER_BYTES

# What a paused call can still receive, beyond the rest of a message that has begun.
STREAM_WINDOW = 128 * 1024
_STREAM_REFILL_BELOW = STREAM_WINDOW // 2
# Every frame is consumed on arrival, so the connection's window has nothing to protect.
CONNECTION_WINDOW = 2**30
_CONNECTION_REFILL_AFTER = 2**24

_OUR_SETTINGS = {
    Setting.ENABLE_PUSH: 0,
    Setting.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
    Setting.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}
_HEADERS, _WHOLE_BLOCK = frames.HEADERS, (END_HEADERS, END_HEADERS | END_STREAM)
_unpack_head = frames.FRAME_HEAD.unpack_from


class Owner(Protocol):
    """Whoever moves a connection's bytes."""

    def write(self, data: bytes) -> None: ...

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None: ...

    def on_settings(self) -> None:
        """The server has said what it allows, so `has_room` may have changed."""

    def on_refused(self, call: Call, details: str) -> None:
        """The server has not processed this call and will not: it is safe to send again."""

    def on_idle(self) -> None:
        """No call is left on the connection."""


class Connection:
    """Listeners run inside `receive`, and may open, cancel or resume any call from there.

    It never sends a PING, since a gRPC server hangs up on a client that sends too many.
    """

    def __init__(self, owner: Owner) -> None:
        self.calls: dict[int, Call] = {}
        self.retired = False  # it takes no more calls, but finishes those that it has
        self.next_stream_id = 1
        self.goaway_note = ""
        self._owner = owner
        self._decoder = ResponseDecoder()
        self._uploads = Uploads()
        self._held = HeldResets(owner.write, owner.call_later)
        self._greeted = False
        self._stream_limit = 0
        self._unparsed = b""
        self._consumed = 0  # bytes of DATA not yet given back to the connection's window
        self._block = bytearray()
        self._block_stream_id = 0  # not 0 while a header block waits for its CONTINUATION
        self._block_ends_stream = False

    @property
    def has_room(self) -> bool:
        return not self.retired and len(self.calls) + len(self._held.ids) < self._stream_limit

    def start(self) -> None:
        settings = b"".join(frames.SETTING.pack(*item) for item in _OUR_SETTINGS.items())
        widening = frames.window_update(0, CONNECTION_WINDOW - frames.DEFAULT_WINDOW)
        self._owner.write(frames.PREFACE + frame(frames.SETTINGS, 0, 0, settings) + widening)

    def open(self, call: Call) -> None:
        """Send a call. The connection must have room."""
        assert call.request is not None
        stream_id = self.next_stream_id
        self.next_stream_id += 2
        self.retired = self.next_stream_id > MAX_INT31
        self.calls[stream_id] = call
        call.carrier, call.stream_id, call.window = self, stream_id, STREAM_WINDOW
        call.attempts += 1
        headers = frames.header_frames(stream_id, call.header_block, self._uploads.frame_size)
        body = MESSAGE_PREFIX.pack(0, len(call.request)) + call.request
        self._owner.write(headers + self._uploads.start(stream_id, body))

    def reset(self, call: Call) -> None:
        self._owner.write(reset_frame(call.stream_id))
        self._release(call)

    def cancel(self, call: Call) -> None:
        if call.window == STREAM_WINDOW:  # It has sent nothing, or nothing since a refill.
            self._held.add(call.stream_id)
            self._release(call)
        else:
            self.reset(call)

    def grant_window(self, call: Call) -> None:
        if call.window < _STREAM_REFILL_BELOW and not call.paused:
            # A message is of no use until it is whole, so all the rest of it is let in at once.
            increment = STREAM_WINDOW + call.missing - call.window
            call.window += increment
            self._owner.write(frames.window_update(call.stream_id, increment))

    def end_calls(self, details: str) -> None:
        """The socket is gone."""
        self.retired = True
        for call in list(self.calls.values()):
            call.end(StatusCode.UNAVAILABLE, details)

    def receive(self, data: bytes) -> None:
        """Take the server's next bytes. After a `ProtocolError`, only `end_calls` is left."""
        if self._unparsed:
            data = self._unparsed + data
        at, end = 0, len(data)
        try:
            if not self._greeted and end >= 9 and (data[3] != frames.SETTINGS or data[4] & ACK):
                raise ProtocolError(f"the server does not speak HTTP/2: it began with {data[:9]!r}")
            while (start := at + 9) <= end:
                size_and_kind, flags, stream_id = _unpack_head(data, at)
                size, kind = size_and_kind >> 8, size_and_kind & 0xFF
                if size > DEFAULT_FRAME_SIZE:
                    message = f"the server sent a frame of {size} bytes"
                    raise ProtocolError(message, ErrorCode.FRAME_SIZE_ERROR)
                if start + size > end:
                    break
                at = start + size
                # A token is one whole message in a plain DATA frame, and takes a short cut.
                call = self.calls.get(stream_id)
                if (
                    call is not None
                    and not (kind or flags or self._block_stream_id or call.missing or call.prefix)
                    and call.request is None
                    and 5 <= size <= call.window - _STREAM_REFILL_BELOW
                    and unpack_prefix(data, start) == (0, size - 5)
                ):
                    call.window -= size
                    self._consumed += size
                    call.deliver(data[start + 5 : at])
                elif (
                    kind == _HEADERS
                    and call
                    and flags in _WHOLE_BLOCK
                    and not self._block_stream_id
                ):
                    self._on_block(call, data[start:at], flags != END_HEADERS)
                else:
                    self._on_frame(kind, flags, stream_id & MAX_INT31, data[start:at])
        except ProtocolError as error:
            self.retired = True
            self._owner.write(frame(frames.GOAWAY, 0, 0, bytes(4) + error.code.to_bytes(4)))
            raise
        self._unparsed = data[at:]
        if self._consumed >= _CONNECTION_REFILL_AFTER:
            self._owner.write(frames.window_update(0, self._consumed))
            self._consumed = 0

    def _on_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if self._block_stream_id or kind == frames.CONTINUATION:
            if kind != frames.CONTINUATION or not stream_id or stream_id != self._block_stream_id:
                raise ProtocolError("the server sent a header block's frames out of order")
            self._on_block_fragment(flags, payload)
        elif kind == frames.DATA:
            self._on_data(flags, stream_id, payload)
        elif kind == frames.HEADERS:
            self._on_headers(flags, stream_id, payload)
        elif kind == frames.WINDOW_UPDATE:
            self._on_window_update(stream_id, payload)
        elif kind == frames.RST_STREAM:
            self._on_reset(stream_id, payload)
        elif kind == frames.PUSH_PROMISE:
            raise ProtocolError("the server pushed a stream, though pushing is off")
        elif stream_id and kind in (frames.SETTINGS, frames.PING, frames.GOAWAY):
            raise ProtocolError(f"the server sent a frame of type {kind} on a stream")
        elif kind == frames.SETTINGS and flags & ACK:
            self._held.on_acknowledgement()
        elif kind == frames.SETTINGS:
            self._on_settings(payload)
        elif kind == frames.PING and not flags & ACK:
            require_size(len(payload) == 8, "PING")
            self._owner.write(frame(frames.PING, ACK, 0, payload))
        elif kind == frames.GOAWAY:
            self._on_goaway(payload)

    def _on_data(self, flags: int, stream_id: int, payload: bytes) -> None:
        size = len(payload)
        self._consumed += size
        call = self._find(stream_id)
        if call is None:
            self._held.send([stream_id])
            return
        call.window -= size
        if call.window < 0:
            call.end(StatusCode.INTERNAL, "the server overran the stream's window")
        elif call.request is not None:
            call.end(StatusCode.INTERNAL, "the server sent data before its headers")
        else:
            call.feed(frames.without_padding(payload) if flags & PADDED else payload)
            if flags & END_STREAM:
                call.end(StatusCode.INTERNAL, "the server ended the call without trailers")
            elif call.carrier is not None:
                self.grant_window(call)

    def _on_headers(self, flags: int, stream_id: int, payload: bytes) -> None:
        self._find(stream_id)
        if flags & PADDED:
            payload = frames.without_padding(payload)
        if flags & frames.HAS_PRIORITY:
            require_size(len(payload) >= 5, "HEADERS")
            payload = payload[5:]
        self._block_stream_id, self._block_ends_stream = stream_id, bool(flags & END_STREAM)
        self._on_block_fragment(flags, payload)

    def _on_block_fragment(self, flags: int, fragment: bytes) -> None:
        self._block += fragment
        if len(self._block) > MAX_HEADER_BYTES:
            message = f"the server sent over {MAX_HEADER_BYTES} bytes of headers"
            raise ProtocolError(message, ErrorCode.ENHANCE_YOUR_CALM)
        if not flags & END_HEADERS:
            return
        call, encoded = self.calls.get(self._block_stream_id), bytes(self._block)
        self._block.clear()
        self._block_stream_id = 0
        self._on_block(call, encoded, self._block_ends_stream)

    def _on_block(self, call: Call | None, encoded: bytes, ends_stream: bool) -> None:
        # Decoded even if its call is gone: later blocks can refer to what it adds to the table.
        block = self._decoder.decode(encoded)
        if call is None:
            return
        if ends_stream:
            # If the request is not all sent, our half is still open, and `end` resets it.
            if not self._uploads.is_pending(call.stream_id):
                self._release(call)
            call.end(*block.status)
        elif call.request is None:
            call.end(StatusCode.INTERNAL, "the server sent trailers that do not end the stream")
        elif block.starts_grpc:
            call.request = None
        elif not block.is_interim:
            call.end(*block.status)

    def _on_window_update(self, stream_id: int, payload: bytes) -> None:
        require_size(len(payload) == 4, "WINDOW_UPDATE")
        if data := self._uploads.widen(stream_id, int.from_bytes(payload) & MAX_INT31):
            self._owner.write(data)

    def _on_reset(self, stream_id: int, payload: bytes) -> None:
        require_size(len(payload) == 4, "RST_STREAM")
        if (call := self._find(stream_id)) is None:
            self._held.ids.discard(stream_id)
            return
        error_code = int.from_bytes(payload)
        code, details = frames.status_of_reset(error_code)
        if error_code == ErrorCode.REFUSED_STREAM:
            # gRPC counts a cancelled stream against its limit until the handler returns, so
            # there is no telling when this connection will really have room.
            self.retired = True
            self._on_unprocessed(call, details)
        else:
            self._release(call)
            call.end(code, details)

    def _on_goaway(self, payload: bytes) -> None:
        require_size(len(payload) >= 8, "GOAWAY")
        last_processed = int.from_bytes(payload[:4]) & MAX_INT31
        error_code, reason = int.from_bytes(payload[4:8]), payload[8:208].decode(errors="replace")
        self.goaway_note = f"the server went away with HTTP/2 error {error_code} {reason!r}"
        self.retired = True
        if not self.calls:
            self._owner.on_idle()
        for stream_id in [each for each in self.calls if each > last_processed]:
            # An earlier turn's listener may have cancelled this one.
            if call := self.calls.get(stream_id):
                self._on_unprocessed(call, self.goaway_note)

    def _on_unprocessed(self, call: Call, details: str) -> None:
        self._release(call)
        if call.request is None:  # it has begun to answer, whatever it now claims
            call.end(StatusCode.UNAVAILABLE, details)
        else:
            self._owner.on_refused(call, details)

    def _on_settings(self, payload: bytes) -> None:
        require_size(len(payload) % frames.SETTING.size == 0, "SETTINGS")
        if not self._greeted:
            self._greeted, self._stream_limit = True, MAX_INT31
        for setting, value in frames.SETTING.iter_unpack(payload):
            if setting == Setting.MAX_CONCURRENT_STREAMS:
                self._stream_limit = value
            elif setting == Setting.INITIAL_WINDOW_SIZE:
                if value > MAX_INT31:
                    message = f"the server set a window of {value}"
                    raise ProtocolError(message, ErrorCode.FLOW_CONTROL_ERROR)
                self._uploads.initial_window = value
            elif setting == Setting.MAX_FRAME_SIZE:
                if not DEFAULT_FRAME_SIZE <= value <= frames.MAX_FRAME_SIZE:
                    raise ProtocolError(f"the server set a frame size of {value}")
                self._uploads.frame_size = value
        self._owner.write(frame(frames.SETTINGS, ACK, 0) + self._uploads.advance_all())
        self._owner.on_settings()

    def _find(self, stream_id: int) -> Call | None:
        """None for a stream that has ended: its frames can still be on their way."""
        if stream_id % 2 == 0 or stream_id >= self.next_stream_id:
            raise ProtocolError(f"the server used stream {stream_id}, which was never opened")
        return self.calls.get(stream_id)

    def _release(self, call: Call) -> None:
        self._uploads.discard(call.stream_id)
        del self.calls[call.stream_id]
        call.carrier = None
        if not self.calls:
            self._owner.on_idle()
