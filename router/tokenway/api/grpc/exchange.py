"""One call of Generate or Chat, as the pipeline's client."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence

import grpc
from google.protobuf.message import Message

from tokenway.api.grpc.calls import Context, as_metadata, fail, read_request
from tokenway.api.grpc.dialect import MessageDialect
from tokenway.api.grpc.relayed import RelayedReply
from tokenway.api.uploads import Uploads
from tokenway.api.warnings import shown_warnings
from tokenway.observability.logs import REQUEST_ID_HEADER
from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.lazy_bytes import LazyBytes, ReplyBytes

logger = logging.getLogger(__name__)

_QUICK_BYTES = 1 << 16
_FIRST_CHOICE_ONLY = "n: an http:// worker streams the rows of the first choice alone, and flat"


class GrpcExchange:
    def __init__(
        self, context: Context, headers: Mapping[str, str], dialect: MessageDialect
    ) -> None:
        self.headers = headers
        self.status = 200
        self._context = context
        self.dialect = dialect
        self._is_stream = dialect.streams
        self._queue = MessageQueue(self._write)
        self._metadata: dict[str, str] | None = {}  # None once it is sent
        self._id = ""
        self._warnings: list[str] = []
        self._relayed: RelayedReply | None = None
        self._body: bytes | Iterator[bytes] | None = None
        self._is_small = True

    def identify(self, request_id: str) -> None:
        self.set_head(200, {REQUEST_ID_HEADER: request_id})

    async def read(self, uploads: Uploads) -> bytes:
        self._queue.limit_stalls(uploads.limits.reply_stall)
        return await read_request(self._context, uploads)

    def begin(self, reply_id: str, warnings: Sequence[str], *, is_stream: bool) -> None:
        assert self.dialect.request is not None
        self._id, self._warnings = reply_id, [*self.dialect.request.warnings, *warnings]

    def set_head(self, status: int, headers: Mapping[str, str]) -> None:
        if self._metadata is not None:
            self._metadata |= as_metadata(headers)

    def send(self, body: bytes | Iterator[bytes], length: int | None = None) -> None:
        self._body, self._is_small = body, length is not None and length < _QUICK_BYTES

    def comment_if_idle(self) -> None:
        """gRPC's pings keep a connection alive."""

    def stream(self, events: ReplyBytes) -> bool:
        if not self._is_stream:
            raise TokenwayError(502, "the worker streamed a reply that was asked for whole")
        if self._is_own():
            self._queue.put(events)
        else:
            self._put(self._relayed_reply().chunks(bytes(events)))
        return self._queue.has_room

    def end_stream(self, events: ReplyBytes) -> None:
        self.stream(events)

    def fail_stream(self, events: bytes) -> None:
        """A call's status says it."""

    def when_drained(self, callback: Callable[[], None]) -> None:
        self._queue.when_drained(callback)

    async def respond(self, error: TokenwayError | None) -> None:
        """Returns once the messages are written, so that a shutdown waits for a slow reader."""
        if error is None:
            try:
                await self._complete()
            except TokenwayError as failure:
                error, self.status = failure, failure.status
        await self._queue.until_drained()
        if error is not None:
            await self._open()
            request = self.dialect.request
            fail(self._context, error, request.own_name if request else str)

    @property
    def is_cut_off(self) -> bool:
        return self._queue.has_stalled

    def close(self) -> None:
        self._queue.close()

    async def _complete(self) -> None:
        body, self._body = self._body, None
        if self._is_own():
            if body is not None:
                self._queue.put(body if isinstance(body, bytes) else LazyBytes(body))
        elif body is None:
            self._put(self._relayed_reply().closing_chunks())
        else:
            pieces = [body] if isinstance(body, bytes) else body
            read = self._relayed_reply().whole
            # A long one would hold up every other client's tokens.
            reply = read(pieces) if self._is_small else await asyncio.to_thread(read, pieces)
            chunks = (pb.Chunk(choice=choice) for choice in reply.choices)
            self._put([*chunks, pb.Chunk(usage=reply.usage)] if self._is_stream else [reply])

    def _is_own(self) -> bool:
        """Whether the output comes from our writer, and not from an HTTP worker."""
        return self.dialect.reply is not None and bool(self.dialect.reply.samples)

    def _relayed_reply(self) -> RelayedReply:
        if self._relayed is None:
            request = self.dialect.request
            assert request is not None
            self._relayed = RelayedReply(request)
            is_streamed_chat = request.is_chat and self._is_stream
            if is_streamed_chat and request.asks_for_rows and request.samples_per_prompt > 1:
                self._warnings.append(_FIRST_CHOICE_ONLY)
        return self._relayed

    def _put(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._queue.put(message.SerializeToString())

    async def _write(self, message: bytes) -> None:
        await self._context.write(await self._open() + message)

    async def _open(self) -> bytes:
        """Sends the metadata, once. Gives the fields that `Reply` and `Chunk` both begin with."""
        metadata, self._metadata = self._metadata, None
        if metadata is None:
            return b""
        await self._context.send_initial_metadata(tuple(metadata.items()))
        warnings = shown_warnings(self.dialect.path, self._warnings)
        return pb.Reply(id=self._id, warnings=warnings).SerializeToString()


_HIGH_WATER_BYTES = 1 << 16
_LOOKS_PER_STALL = 5


class MessageQueue:
    def __init__(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._write = write
        self._messages: deque[ReplyBytes] = deque()
        self._bytes = 0
        self._writer: asyncio.Task[None] | None = None
        self._waiting: list[Callable[[], None]] = []
        self._is_closed = False
        self.has_stalled = False
        self._next_look: asyncio.TimerHandle | None = None

    def limit_stalls(self, seconds: float) -> None:
        """Cancels the calling task once one message has waited this long."""
        task = asyncio.current_task()
        assert task is not None
        if seconds < math.inf:
            self._look(task, seconds, None, 0)

    def _look(self, task: asyncio.Task[object], seconds: float, seen: object, looks: int) -> None:
        first = self._messages[0] if self._messages else None
        looks = looks + 1 if first is seen and first is not None else 0
        if looks < _LOOKS_PER_STALL:
            later = task.get_loop().call_later
            self._next_look = later(
                seconds / _LOOKS_PER_STALL, self._look, task, seconds, first, looks
            )
        else:
            logger.warning("a client is cut off, having read nothing for %g s", seconds)
            self.has_stalled = True
            task.cancel()

    @property
    def has_room(self) -> bool:
        return self._bytes < _HIGH_WATER_BYTES

    def put(self, message: ReplyBytes) -> None:
        if not self._is_closed:
            self._messages.append(message)
            self._bytes += len(message)
            self._writer = self._writer or asyncio.create_task(self._write_all())

    def when_drained(self, callback: Callable[[], None]) -> None:
        self._waiting.append(callback)

    async def until_drained(self) -> None:
        if self._writer is not None:
            await self._writer

    def close(self) -> None:
        self._is_closed = True
        if self._next_look is not None:
            self._next_look.cancel()
        if self._writer is not None:
            self._writer.cancel()

    async def _write_all(self) -> None:
        try:
            while self._messages:
                if isinstance(message := self._messages[0], LazyBytes):
                    message = await asyncio.to_thread(bytes, message)
                await self._write(message)
                self._bytes -= len(self._messages.popleft())
        except grpc.aio.BaseError:  # The client has left, so the call is about to be cancelled.
            self._is_closed = True
            return
        self._writer = None
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            callback()
