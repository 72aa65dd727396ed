"""What every protocol's running Generate call does alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from grpc import StatusCode

from tokenway.backends.grpc_shared.errors import worker_error
from tokenway.backends.transports.interface import Stream
from tokenway_pipeline.engine import EngineListener
from tokenway_pipeline.errors import WorkerError


class GrpcCall(ABC):
    """A subclass opens `_stream`, and clears `_open` before it reports the request's end."""

    __slots__ = ("_id", "_listener", "_open", "_send_abort", "_stream")
    _stream: Stream

    def __init__(
        self, request_id: str, listener: EngineListener, send_abort: Callable[[str], None]
    ) -> None:
        self._id = request_id
        self._listener = listener
        self._send_abort = send_abort
        self._open = True

    def cancel(self) -> None:
        if self._open:
            self._open = False
            self._stream.cancel()
            # Cancelling alone can leave the request running in the scheduler.
            self._send_abort(self._id)

    def abort(self) -> None:
        if self._open:
            self._send_abort(self._id)

    def pause(self) -> None:
        self._stream.pause()

    def resume(self) -> None:
        self._stream.resume()

    @abstractmethod
    def on_message(self, message: bytes) -> None: ...

    def on_close(self, code: StatusCode, details: str) -> None:
        if self._open:
            self._open = False
            self._ended_unfinished(code, details)

    def _ended_unfinished(self, code: StatusCode, details: str) -> None:
        if code is StatusCode.OK:
            self._listener.on_error(WorkerError(502, "the worker's stream ended unfinished"))
        else:
            self._listener.on_error(worker_error(code, details))

    def _reject_message(self) -> None:
        self.cancel()
        self._listener.on_error(WorkerError(502, "the worker sent a malformed message"))
