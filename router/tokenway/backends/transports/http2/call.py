"""One call: the handle that its caller holds, and the cutting of DATA into gRPC messages."""

from io import BytesIO
from struct import Struct
from typing import Protocol

from grpc import StatusCode

from tokenway.backends.transports.interface import (
    MAX_MESSAGE_BYTES,
    Listener,
    listener_failure,
    report_close,
)

MESSAGE_PREFIX = Struct(">BI")  # whether the message is compressed, and its size
unpack_prefix = MESSAGE_PREFIX.unpack_from


class Carrier(Protocol):
    """The connection that a call is on."""

    def reset(self, call: "Call") -> None: ...

    def cancel(self, call: "Call") -> None: ...

    def grant_window(self, call: "Call") -> None: ...


class Call:
    """It outlives a stream, since a call that a server refuses is sent again on another."""

    __slots__ = (
        "_body",
        "attempts",
        "carrier",
        "header_block",
        "listener",
        "missing",
        "paused",
        "prefix",
        "request",
        "stream_id",
        "window",
    )

    def __init__(self, header_block: bytes, request: bytes, listener: Listener) -> None:
        self.header_block = header_block
        self.request: bytes | None = request  # kept until the answer starts, to be sent again
        self.listener: Listener | None = listener  # None once the call has ended
        self.attempts = 0
        self.carrier: Carrier | None = None
        self.stream_id = 0
        self.window = 0  # bytes that the server may still send
        self.paused = False
        self.missing = 0  # bytes still to come of the message in `_body`
        self._body: BytesIO | None = None
        self.prefix = b""  # the start of a prefix that a frame's end cut short

    def cancel(self) -> None:
        if self.carrier is not None:
            self.carrier.cancel(self)
        self._close()

    def _close(self) -> None:
        self.listener = self.request = self._body = None
        if self.carrier is not None:
            self.carrier.reset(self)

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused = False
        if self.carrier is not None:
            self.carrier.grant_window(self)

    def end(self, code: StatusCode, details: str) -> None:
        listener = self.listener
        if code is StatusCode.OK and (self.missing or self.prefix):
            code, details = StatusCode.INTERNAL, "the server ended the call inside a message"
        self._close()
        if listener is not None:
            report_close(listener, code, details)

    def feed(self, data: bytes) -> None:
        """Take a DATA frame's content, and push each message that it completes."""
        at = 0
        if self._body is not None:
            at = self._body.write(data[: self.missing])
            self.missing -= at
            if self.missing:
                return
            # BytesIO gives its buffer away uncopied, which matters at 80 MB.
            message, self._body = self._body.getvalue(), None
            self.deliver(message)
        elif self.prefix:
            data, self.prefix = self.prefix + data, b""

        end = len(data)
        while at < end and self.listener is not None:
            start = at + 5
            if start > end:
                self.prefix = data[at:]
                return
            compressed, size = unpack_prefix(data, at)
            at = start + size
            if compressed:
                self.end(StatusCode.INTERNAL, "the server compressed a message unasked")
            elif at <= end:
                self.deliver(data[start:at])
            elif size > MAX_MESSAGE_BYTES:
                self.end(*too_large("the server's message", size))
            else:
                self._body = BytesIO()
                self.missing = size - self._body.write(data[start:])

    def deliver(self, message: bytes) -> None:
        assert self.listener is not None
        try:
            self.listener.on_message(message)
        except Exception as error:
            self.end(*listener_failure(error))


def too_large(what: str, size: int) -> tuple[StatusCode, str]:
    return StatusCode.RESOURCE_EXHAUSTED, f"{what} has {size} bytes, over {MAX_MESSAGE_BYTES}"
