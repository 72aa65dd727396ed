"""Cancels calls that the server has not answered, without looking like a flood of resets.

A server on Rust's h2, such as SGLang 1.0's, hangs up on every call of a connection once it finds
20 streams that were reset before it took them up. One cancelled batch and a short stall do that.
Headers are no sign that it is safe: SGLang 1.0 sends them before its scheduler has the request,
and if the reset comes in between, it runs the request to its end.
"""

from collections.abc import Callable
from functools import partial

from tokenway.backends.transports.http2.frames import RST_STREAM, SETTINGS, ErrorCode, frame

# From when a server has read a call until it can be expected to have taken it up.
_ACCEPT_SECONDS = 1.0


def reset_frame(stream_id: int) -> bytes:
    return frame(RST_STREAM, 0, stream_id, ErrorCode.CANCEL.to_bytes(4))


class HeldResets:
    """A reset goes once the stream's first output has come, or soon after the server has read it.

    An empty SETTINGS frame shows how far the server has read. It is acknowledged in order, like a
    PING, and gRPC servers do not ration it.
    """

    def __init__(
        self,
        write: Callable[[bytes], None],
        call_later: Callable[[float, Callable[[], None]], None],
    ) -> None:
        self.ids: set[int] = set()
        self._write = write
        self._call_later = call_later
        # What the next acknowledgement covers. The first is for the connection's own settings.
        self._asked: list[int] | None = []
        self._unasked: list[int] = []

    def add(self, stream_id: int) -> None:
        self.ids.add(stream_id)
        self._unasked.append(stream_id)
        self._ask()

    def on_acknowledgement(self) -> None:
        if self._asked:
            self._call_later(_ACCEPT_SECONDS, partial(self.send, self._asked))
        self._asked = None
        self._ask()

    def _ask(self) -> None:
        if self._asked is None and self._unasked:
            self._asked, self._unasked = self._unasked, []
            self._write(frame(SETTINGS, 0, 0))

    def send(self, stream_ids: list[int]) -> None:
        for stream_id in stream_ids:
            if stream_id in self.ids:
                self.ids.remove(stream_id)
                self._write(reset_frame(stream_id))
