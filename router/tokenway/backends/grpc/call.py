"""What every protocol's calls do alike: write a prompt, run, and report an error."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from google.protobuf.message import DecodeError
from grpc import StatusCode

from tokenway.backends.transports.interface import OWN_FAULT, Stream, Transport
from tokenway.descriptors import is_own_shortage
from tokenway_pipeline.base.errors import OwnFaultError, TooLargeError, WorkerError
from tokenway_pipeline.model.packed_ids import MANY_IDS, largest
from tokenway_pipeline.ports.engine import EngineListener, EngineRequest, Finish

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.NOT_FOUND: 400,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}

_GRPCIO_UNREACHED = re.compile("failed to connect|DNS resolution failed|errors resolving")
# Only its words tell this from a full queue. They are those of our transport, grpcio and tonic.
_TOO_LARGE = re.compile(r"has \d+ bytes, over \d|message larger than max|message length too large")
_SIZE_CODES = (StatusCode.RESOURCE_EXHAUSTED, StatusCode.OUT_OF_RANGE)
_OF_THE_REQUEST = re.compile("the request has|CLIENT: Sent|SERVER: Received|decoded message")
_LENGTH_DELIMITED = 2
# An abort that overtakes its request is lost, so it is sent again until the request ends.
_ABORT_AGAIN_SECONDS = 0.5
_LAST_MESSAGE_SECONDS = 1.0

# Takes a request's id, and gives the call to the worker's `Abort`.
SendAbort = Callable[[str], asyncio.Task[Any]]


def worker_error(code: StatusCode, details: str) -> WorkerError:
    is_unreached = code is StatusCode.UNAVAILABLE and _GRPCIO_UNREACHED.match(details)
    if details.startswith(OWN_FAULT) or (is_unreached and is_own_shortage(details)):
        return OwnFaultError(details.removeprefix(OWN_FAULT))
    status = _HTTP_STATUS.get(code, 502)
    if status == 400:
        return WorkerError(status, details or f"the worker refused the request ({code.name})")
    return WorkerError(status, f"the worker failed ({code.name}): {details}")


class GrpcCall(ABC):
    """A subclass opens `_stream`, and clears `_open` before it reports the request's end."""

    __slots__ = ("_id", "_listener", "_open", "_send_abort", "_stream")
    _stream: Stream

    def __init__(self, request_id: str, listener: EngineListener, send_abort: SendAbort) -> None:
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
            self._send_abort(self._id).add_done_callback(self._after_abort)

    def _ends_when_aborted(self) -> bool:
        """Whether the server surely ends the call. Else its answer to `Abort` is all there is."""
        return False

    def _after_abort(self, sent: asyncio.Task[Any]) -> None:
        if not self._open or sent.cancelled():
            return
        loop = asyncio.get_running_loop()
        if sent.exception() or self._ends_when_aborted():
            loop.call_later(_ABORT_AGAIN_SECONDS, self.abort)
        else:
            loop.call_later(_LAST_MESSAGE_SECONDS, self._end_as_aborted)

    def _end_as_aborted(self) -> None:
        if self._open:
            self.cancel()
            self._listener.on_finish(Finish("abort"))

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
        elif code in _SIZE_CODES and _TOO_LARGE.search(details):
            is_reply = not _OF_THE_REQUEST.search(details)
            self._listener.on_error(TooLargeError(details, is_reply=is_reply))
        else:
            self._listener.on_error(worker_error(code, details))

    def _report(self, end: Finish | WorkerError) -> None:
        if isinstance(end, Finish):
            self._listener.on_finish(end)
        else:
            self._listener.on_error(end)

    def _reject_message(self) -> None:
        self.cancel()
        self._listener.on_error(WorkerError(502, "the worker sent a malformed message"))


class EmbedReply(Protocol):
    """The fields that SGLang's and vLLM's replies share."""

    @property
    def embedding(self) -> Sequence[float]: ...

    @property
    def prompt_tokens(self) -> int: ...


class EmbedCall(GrpcCall):
    __slots__ = ("_parse", "_prompt_tokens")

    def __init__(
        self,
        request: EngineRequest,
        listener: EngineListener,
        transport: Transport,
        send_abort: SendAbort,
        method: str,
        encoded: bytes,
        parse: Callable[[bytes], EmbedReply],
    ) -> None:
        super().__init__(request.id, listener, send_abort)
        self._parse = parse
        self._prompt_tokens = len(request.prompt_ids)
        self._stream = transport.open(method, encoded, self, request.trace)

    def on_message(self, message: bytes) -> None:
        if not self._open:
            return
        try:
            reply = self._parse(message)
        except DecodeError:
            self._reject_message()
            return
        self._open = False
        # SGLang swaps a prompt that it gives up on for one token, and sends that token's vector.
        if reply.prompt_tokens not in (0, self._prompt_tokens):
            counts = f"{reply.prompt_tokens} of the input's {self._prompt_tokens} tokens"
            self._listener.on_error(WorkerError(502, f"the worker read {counts}"))
        elif not reply.embedding:
            self._listener.on_error(WorkerError(502, "the worker sent an empty embedding"))
        else:
            self._listener.on_finish(Finish("length", embedding=reply.embedding[:]))


def nested(parts: list[bytes], *numbers: int) -> list[bytes]:
    """`parts` as the value of the field that these numbers lead to, from the outermost message.

    Appended to a message, it merges into it. An image is then copied once, by the caller's join.
    """
    for number in reversed(numbers):
        parts = [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(sum(map(len, parts))), *parts]
    return parts


def serialize_with_prompt(request: Any, ids: Sequence[int]) -> bytes:
    """For a message with `tokenized.input_ids`, as both SGLang's and vLLM's requests have."""
    if len(ids) < MANY_IDS or largest(ids) >> 28:
        request.tokenized.input_ids.extend(list(ids))
        return bytes(request.SerializeToString())
    # The library would take them one Python object at a time. A parser merges what is appended.
    outer = request.DESCRIPTOR.fields_by_name["tokenized"]
    inner = outer.message_type.fields_by_name["input_ids"]
    field = nested([_four_byte_varints(ids)], outer.number, inner.number)
    return b"".join([request.SerializeToString(), *field])


def _four_byte_varints(ids: Sequence[int]) -> bytes:
    """Seven bits in each byte. A varint may be longer than its value needs."""
    value = np.asarray(ids, dtype=np.uint32)
    halves = value & 0x3FFF | value << 2 & 0x3FFF0000
    sevens = halves & 0x007F007F | halves << 1 & 0x7F007F00
    return (sevens | 0x00808080).astype("<u4", copy=False).tobytes()


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
