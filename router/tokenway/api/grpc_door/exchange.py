"""One call of Generate or Chat, as the pipeline's client."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from google.protobuf.message import Message

from tokenway.api.grpc_door.calls import as_metadata, read_request
from tokenway.api.grpc_door.outbox import Outbox
from tokenway.api.grpc_door.parsing import parse_request
from tokenway.api.grpc_door.relayed import RelayedReply
from tokenway.api.grpc_door.requests import Translation
from tokenway.api.grpc_door.shape import MessageShape
from tokenway.api.grpc_door.statuses import Context, fail
from tokenway.api.warnings import shown_warnings
from tokenway.observability.logs import REQUEST_ID_HEADER
from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.errors import TokenwayError
from tokenway_pipeline.preparation.prepared import ChatForm, GenerateForm, Prepared, Route
from tokenway_pipeline.processing.choice import encode

T = TypeVar("T")
R = TypeVar("R")
_QUICK_BYTES = 1 << 16
_FIRST_CHOICE_ONLY = "n: an http:// worker streams the rows of the first choice alone, and flat"


class GrpcExchange:
    def __init__(
        self, context: Context, headers: Mapping[str, str], route: Route, *, stream: bool
    ) -> None:
        self.headers = headers
        self.status = 200
        self._context = context
        self._route = route
        self._is_stream = stream
        self._outbox = Outbox(self._write)
        self._metadata: dict[str, str] | None = {}  # None once it is sent
        self._id = ""
        self._warnings: list[str] = []
        self._request: Translation | None = None
        self._shape: MessageShape | None = None
        self._relayed: RelayedReply | None = None
        self._body: bytes | Iterator[bytes] | None = None
        self._is_small = True

    def identify(self, request_id: str) -> None:
        self.set_head(200, {REQUEST_ID_HEADER: request_id})

    async def read(self) -> bytes:
        data = await read_request(self._context)
        self._request, body = await _call(self._translate, data, is_quick=len(data) < _QUICK_BYTES)
        self.warn(self._request.warnings)
        return body

    def own_shape(self, prepared: Prepared) -> MessageShape | None:
        self._id = prepared.id
        if isinstance(prepared.form, GenerateForm | ChatForm):
            self._shape = MessageShape(prepared.form)
        return self._shape

    def warn(self, warnings: Sequence[str]) -> None:
        self._warnings += warnings

    def set_head(self, status: int, headers: Mapping[str, str]) -> None:
        if self._metadata is not None:
            self._metadata |= as_metadata(headers)

    def send(self, body: bytes | Iterator[bytes], length: int | None = None) -> None:
        self._body, self._is_small = body, length is not None and length < _QUICK_BYTES

    def expect_stream(self) -> None:
        """gRPC's pings keep a connection alive."""

    def comment_if_idle(self) -> None:
        """Likewise."""

    def stream(self, events: bytes) -> bool:
        if not self._is_stream:
            raise TokenwayError(502, "the worker streamed a reply that was asked for whole")
        if self._is_own():
            self._outbox.put(events)
        else:
            self._put(self._relayed_reply().chunks(events))
        return self._outbox.has_room

    def end_stream(self, events: bytes) -> None:
        self.stream(events)

    def when_drained(self, callback: Callable[[], None]) -> None:
        self._outbox.when_drained(callback)

    async def respond(self, error: TokenwayError | None) -> None:
        """Returns once the messages are written, so that a shutdown waits for a slow reader."""
        if error is None:
            try:
                await self._complete()
            except TokenwayError as failure:
                error, self.status = failure, failure.status
        await self._outbox.until_drained()
        if error is not None:
            await self._open()
            fail(self._context, error, self._request.own_name if self._request else str)

    def close(self) -> None:
        self._outbox.close()

    def _translate(self, data: bytes) -> tuple[Translation, bytes]:
        kind = pb.ChatRequest if self._route is Route.CHAT else pb.GenerateRequest
        request = Translation(parse_request(data, kind), stream=self._is_stream)
        return request, encode(request.fields)

    async def _complete(self) -> None:
        body, self._body = self._body, None
        if self._is_own():
            if isinstance(body, bytes):
                self._outbox.put(body)
        elif body is None:
            self._put(self._relayed_reply().closing_chunks())
        else:
            pieces = [body] if isinstance(body, bytes) else body
            reply = await _call(self._relayed_reply().whole, pieces, is_quick=self._is_small)
            chunks = (pb.Chunk(choice=choice) for choice in reply.choices)
            self._put([*chunks, pb.Chunk(usage=reply.usage)] if self._is_stream else [reply])

    def _is_own(self) -> bool:
        """Whether the output comes from our shape, and not from an HTTP worker."""
        return self._shape is not None and bool(self._shape.choices)

    def _relayed_reply(self) -> RelayedReply:
        if self._relayed is None:
            request = self._request
            assert request is not None
            self._relayed = RelayedReply(request)
            is_streamed_chat = request.is_chat and self._is_stream
            if is_streamed_chat and request.asks_for_rows and request.samples_per_prompt > 1:
                self.warn([_FIRST_CHOICE_ONLY])
        return self._relayed

    def _put(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._outbox.put(message.SerializeToString())

    async def _write(self, message: bytes) -> None:
        await self._context.write(await self._open() + message)

    async def _open(self) -> bytes:
        """Sends the metadata, once. Gives the fields that `Reply` and `Chunk` both begin with."""
        metadata, self._metadata = self._metadata, None
        if metadata is None:
            return b""
        await self._context.send_initial_metadata(tuple(metadata.items()))
        warnings = shown_warnings(self._route.value, self._warnings)
        return pb.Reply(id=self._id, warnings=warnings).SerializeToString()


async def _call(work: Callable[[T], R], argument: T, *, is_quick: bool) -> R:
    """Long work would hold up every other client's tokens."""
    return work(argument) if is_quick else await asyncio.to_thread(work, argument)
