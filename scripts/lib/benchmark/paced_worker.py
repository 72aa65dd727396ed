"""A gRPC worker that streams tokens for next to no CPU, so that a router gives out before it does.

It speaks just enough HTTP/2 to answer `Generate` from messages that were encoded beforehand, one
for each stream in each step. Every other call is passed on to a simulator.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hpack
from grpc import StatusCode
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends.transports.http2 import frames
from tokenway.backends.transports.http2.call import MESSAGE_PREFIX
from tokenway.backends.transports.http2.frames import ACK, END_HEADERS, END_STREAM, Setting, frame
from tokenway.backends.transports.interface import Transport

PROMPT_TOKENS = 64
_RESPONSE_HEAD = {":status": "200", "content-type": "application/grpc"}


def _header_block(fields: dict[str, str]) -> bytes:
    """It adds nothing to the reader's table, so it can be sent any number of times."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*each) for each in fields.items()])


_HEAD, _OK = _header_block(_RESPONSE_HEAD), _header_block({"grpc-status": "0"})


def output_messages(ids: Sequence[int]) -> list[bytes]:
    """The messages of a reply, without the request's id. A parser merges that in."""
    counts = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": len(ids)}
    chunks = [
        pb.GenerateStreamChunk(token_ids=[id_], **counts | {"completion_tokens": count})
        for count, id_ in enumerate(ids, 1)
    ]
    end = pb.GenerateComplete(output_ids=ids[-1:], finish_reason="length", **counts)
    messages = [*(pb.GenerateResponse(chunk=each) for each in chunks)]
    return [each.SerializeToString() for each in (*messages, pb.GenerateResponse(complete=end))]


class PacedWorker:
    """A request gets its first token at once, and one more in each of the worker's steps."""

    def __init__(self, simulator: Transport, messages: list[bytes]) -> None:
        self.simulator, self.messages = simulator, messages
        self.connections: set[_Connection] = set()

    def connection(self) -> asyncio.Protocol:
        return _Connection(self)

    async def keep_stepping(self, first_at: float, seconds: float) -> None:
        loop, due = asyncio.get_running_loop(), first_at
        while True:
            await asyncio.sleep(due - loop.time())
            for connection in self.connections:
                connection.step()
            due = max(due + seconds, loop.time())


@dataclass(slots=True)
class _Reply:
    id_field: bytes
    sent: int = 0


class _Connection(asyncio.Protocol):
    def __init__(self, worker: PacedWorker) -> None:
        self._worker = worker
        self._decoder = hpack.Decoder()
        self._unparsed = b""
        self._skip = len(frames.PREFACE)
        self._requests: dict[int, tuple[str, bytes]] = {}  # the path, and the body so far
        self._replies: dict[int, _Reply] = {}
        # A reply fits in its stream's window, so only the connection's is counted.
        self._window = frames.DEFAULT_WINDOW

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._worker.connections.add(self)
        widest = frames.window_update(0, frames.MAX_INT31 - frames.DEFAULT_WINDOW)
        self.write(frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(*_MANY_STREAMS)) + widest)

    def connection_lost(self, error: Exception | None) -> None:
        self._worker.connections.discard(self)

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def data_received(self, data: bytes) -> None:
        data, at, self._skip = self._unparsed + data, self._skip, 0
        while at + 9 <= len(data):
            size_and_kind, flags, stream_id = frames.FRAME_HEAD.unpack_from(data, at)
            if (end := at + 9 + (size_and_kind >> 8)) > len(data):
                break
            self._on_frame(size_and_kind & 0xFF, flags, stream_id, data[at + 9 : end])
            at = end
        self._unparsed = data[at:]

    def _on_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if kind == frames.HEADERS:
            self._requests[stream_id] = dict(self._decoder.decode(payload))[":path"], b""
        elif kind == frames.DATA:
            path, body = self._requests.pop(stream_id)
            if flags & END_STREAM:
                self._answer(stream_id, path, (body + payload)[MESSAGE_PREFIX.size :])
            else:
                self._requests[stream_id] = path, body + payload
        elif kind == frames.RST_STREAM:
            self._replies.pop(stream_id, None)
        elif kind == frames.WINDOW_UPDATE and not stream_id:
            self._window += int.from_bytes(payload)
        elif kind in (frames.SETTINGS, frames.PING) and not flags & ACK:
            self.write(frame(kind, ACK, 0, payload if kind == frames.PING else b""))

    def _answer(self, stream_id: int, path: str, request: bytes) -> None:
        head = frame(frames.HEADERS, END_HEADERS, stream_id, _HEAD)
        if path.endswith("/Generate"):
            named = pb.GenerateResponse(
                request_id=pb.GenerateRequest.FromString(request).request_id
            )
            reply = self._replies[stream_id] = _Reply(named.SerializeToString())
            self.write(head + self._next_frames(stream_id, reply))
        else:
            self.write(head)
            self._worker.simulator.open(path, request, _PassedOn(self, stream_id))

    def step(self) -> None:
        if self._replies and self._window > 0:
            self.write(b"".join([self._next_frames(*each) for each in list(self._replies.items())]))

    def _next_frames(self, stream_id: int, reply: _Reply) -> bytes:
        messages = self._worker.messages
        data = self.data_frame(stream_id, reply.id_field + messages[reply.sent])
        reply.sent += 1
        if reply.sent < len(messages) - 1:
            return data
        del self._replies[stream_id]
        data += self.data_frame(stream_id, reply.id_field + messages[-1])
        return data + frame(frames.HEADERS, END_HEADERS | END_STREAM, stream_id, _OK)

    def data_frame(self, stream_id: int, message: bytes) -> bytes:
        size = MESSAGE_PREFIX.size + len(message)
        self._window -= size
        return frame(frames.DATA, 0, stream_id, MESSAGE_PREFIX.pack(0, len(message)) + message)


_MANY_STREAMS = Setting.MAX_CONCURRENT_STREAMS, 100_000


@dataclass(frozen=True, slots=True)
class _PassedOn:
    connection: _Connection
    stream_id: int

    def on_message(self, message: bytes) -> None:
        self.connection.write(self.connection.data_frame(self.stream_id, message))

    def on_close(self, code: StatusCode, details: str) -> None:
        trailers = _header_block({"grpc-status": str(code.value[0])})
        self.connection.write(
            frame(frames.HEADERS, END_HEADERS | END_STREAM, self.stream_id, trailers)
        )
