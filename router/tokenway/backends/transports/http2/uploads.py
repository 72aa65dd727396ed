"""Request bodies, let out as fast as the server's flow-control windows allow."""

from dataclasses import dataclass

from tokenway.backends.transports.http2.frames import (
    DATA,
    DEFAULT_FRAME_SIZE,
    DEFAULT_WINDOW,
    END_STREAM,
    MAX_INT31,
    ErrorCode,
    ProtocolError,
    frame,
)


@dataclass(slots=True)
class _Upload:
    unsent: memoryview
    # Granted less sent. The initial window is left out, since the server can change it later.
    credit: int = 0


class Uploads:
    """One connection's unsent bodies. Bytes returned are the DATA frames that may now go out."""

    def __init__(self) -> None:
        self.frame_size = DEFAULT_FRAME_SIZE
        self.initial_window = DEFAULT_WINDOW
        self._connection_window = DEFAULT_WINDOW
        self._pending: dict[int, _Upload] = {}

    def start(self, stream_id: int, body: bytes) -> bytes:
        size = len(body)
        if size <= min(self._connection_window, self.initial_window, self.frame_size):
            self._connection_window -= size
            return frame(DATA, END_STREAM, stream_id, body)
        self._pending[stream_id] = _Upload(memoryview(body))
        return self._advance(stream_id)

    def widen(self, stream_id: int, increment: int) -> bytes:
        if stream_id == 0:
            self._connection_window += increment
            if self._connection_window > MAX_INT31:
                raise ProtocolError("the server overfilled a window", ErrorCode.FLOW_CONTROL_ERROR)
            return self.advance_all()
        if stream_id not in self._pending:
            return b""
        self._pending[stream_id].credit += increment
        return self._advance(stream_id)

    def advance_all(self) -> bytes:
        return b"".join(self._advance(each) for each in [*self._pending] if self._connection_window)

    def is_pending(self, stream_id: int) -> bool:
        return stream_id in self._pending

    def discard(self, stream_id: int) -> None:
        self._pending.pop(stream_id, None)

    def _advance(self, stream_id: int) -> bytes:
        upload = self._pending[stream_id]
        frames: list[bytes] = []
        while upload.unsent:
            window = min(self._connection_window, self.initial_window + upload.credit)
            if window <= 0:
                return b"".join(frames)
            piece = upload.unsent[: min(window, self.frame_size)]
            upload.unsent = upload.unsent[len(piece) :]
            upload.credit -= len(piece)
            self._connection_window -= len(piece)
            frames.append(frame(DATA, 0 if upload.unsent else END_STREAM, stream_id, piece))
        del self._pending[stream_id]
        return b"".join(frames)
