"""One running Generate call of `SglangScheduler`, and the reading of its messages."""

import json
from collections.abc import Iterable, Sequence
from io import BytesIO
from typing import Any

from google.protobuf.message import DecodeError
from grpc import StatusCode
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends.grpc.call import GrpcCall, SendAbort
from tokenway.backends.sglang.grpc_extension import (
    add_pieces,
    read_masks,
    read_outputs,
    with_outputs,
)
from tokenway.backends.sglang.grpc_requests import encode_request
from tokenway.backends.transports.interface import Transport
from tokenway.protos.worker_extension_pb2 import Outputs
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.lazy_bytes import read_column
from tokenway_pipeline.ports.engine import EngineListener, EngineRequest, Finish, Logprobs, Row

SERVICE = "/sglang.grpc.scheduler.SglangScheduler/"
_GENERATE = SERVICE + "Generate"
# How the Python servicer ends a request that someone aborted before it ran.
_ABORTED_IN_THE_QUEUE = "Request aborted"
_parse = pb.GenerateResponse.FromString
# In tokens. A shorter chunk is a stream's, or the first or last of a whole reply.
_LONG_CHUNK = 64
# Reading and writing this many holds the loop for a few milliseconds.
_MOST_UNREAD = 2048


class UnreadChunks:
    """Messages that are parsed end to end merge, and so make one chunk of all their tokens."""

    __slots__ = ("_messages", "_with_logprobs", "count")

    def __init__(self, with_logprobs: bool) -> None:
        self._with_logprobs = with_logprobs
        self._messages: list[bytes] = []
        self.count = 0

    def add(self, message: bytes, tokens: int) -> None:
        self._messages.append(message)
        self.count += tokens

    def take(self) -> tuple[list[int], Logprobs | None]:
        chunk = _parse(b"".join(self._messages)).chunk
        self._messages, self.count, ids = [], 0, chunk.token_ids[:]
        if not self._with_logprobs:
            return ids, None
        return ids, read_output_logprobs(chunk.output_logprobs, ids)


class GenerateCall(GrpcCall):
    __slots__ = (
        "_has_images",
        "_is_extended",
        "_may_put_by",
        "_pieces",
        "_received",
        "_rows_received",
        "_unread",
        "_wants_extras",
        "_wants_logprobs",
        "_wants_masks",
        "_wants_only_ids",
    )

    def __init__(
        self,
        request: EngineRequest,
        listener: EngineListener,
        transport: Transport,
        send_abort: SendAbort,
        is_extended: bool,
    ) -> None:
        super().__init__(request.id, listener, send_abort)
        self._wants_logprobs = request.logprobs is not None
        self._wants_masks = request.extras is not None and request.extras.sampling_mask is not None
        self._wants_only_ids = not (self._wants_logprobs or self._wants_masks)
        self._wants_extras = request.extras is not None
        self._is_extended = is_extended
        self._has_images = bool(request.images)
        self._may_put_by = (request.stream_interval or 0) >= _LONG_CHUNK
        self._pieces: dict[str, BytesIO] = {}
        self._received = 0
        self._rows_received = 0
        self._unread: UnreadChunks | None = None
        self._stream = transport.open(_GENERATE, encode_request(request), self, request.trace)

    def on_message(self, message: bytes) -> None:
        if not self._open:
            return
        try:
            response = _parse(message)
            if self._may_put_by and self._received:
                count = len(response.chunk.token_ids)
                if count >= _LONG_CHUNK and self._put_by(message, count):
                    return
                if self._unread is not None and not self._read_unread():
                    return
            # Nearly every message: more ids for a request that wants nothing else.
            if self._wants_only_ids and self._received and (ids := response.chunk.token_ids[:]):
                self._received += len(ids)
                self._listener.on_tokens(ids, None)
                return
            is_chunk = response.HasField("chunk")
            # A later chunk without tokens announces other weights.
            has_more = self._wants_extras or not (self._received and response.chunk.token_ids)
            more = read_outputs(message) if self._is_extended and has_more else None
        except DecodeError:
            self._reject_message()
            return
        if is_chunk:
            self._on_chunk(response.chunk, more)
        elif response.HasField("complete"):
            self._on_complete(response.complete, more)
        elif more and self._wants_extras:
            add_pieces(self._pieces, more)
            self._listener.on_rows_arriving()

    def _put_by(self, message: bytes, count: int) -> bool:
        unread = self._unread or UnreadChunks(self._wants_logprobs)
        if not self._listener.can_wait_for(unread):
            self._may_put_by = False
            return False
        self._unread = unread
        self._received += count
        unread.add(message, count)
        if unread.count >= _MOST_UNREAD:
            self._read_unread()
        return True

    def _read_unread(self) -> bool:
        """False if the listener has then cancelled the call."""
        if self._unread is not None and self._unread.count:
            self._listener.on_tokens(*self._unread.take())
        return self._open

    def _ends_when_aborted(self) -> bool:
        return self._is_extended

    def _ended_unfinished(self, code: StatusCode, details: str) -> None:
        self._read_unread()
        if code is StatusCode.INTERNAL and details == _ABORTED_IN_THE_QUEUE:
            self._listener.on_finish(Finish("abort"))
        else:
            super()._ended_unfinished(code, details)

    def _on_chunk(self, chunk: pb.GenerateStreamChunk, more: Outputs | None) -> None:
        if not self._received or (self._wants_logprobs and chunk.HasField("input_logprobs")):
            self._report_prompt(chunk, more)
        elif more and more.weight_version:
            self._listener.on_prompt(chunk.cached_tokens, None, more.weight_version)
            return
        ids, logprobs = chunk.token_ids[:], None
        if self._wants_logprobs or self._wants_masks:
            logprobs = read_output_logprobs(chunk.output_logprobs, ids)
            logprobs.masks = read_masks(more) if more else []
            self._rows_received += len(logprobs.selected)
        self._received += len(ids)
        self._listener.on_tokens(ids, logprobs)

    def _on_complete(self, complete: pb.GenerateComplete, more: Outputs | None) -> None:
        # Before the listener hears of it, so that nothing aborts a request that has ended.
        self._open = False
        self._report_prompt(complete, more)
        # It repeats the last chunk, or all of them. Only in the second case can it hold more.
        count = len(complete.output_ids)
        is_whole = count == complete.completion_tokens or not self._received
        only_scores = not self._received and not self._rows_received and self._wants_logprobs
        if (is_whole and count > self._received) or only_scores:
            ids = complete.output_ids[self._received :]
            logprobs = read_output_logprobs(complete.output_logprobs, ids, self._received)
            self._listener.on_tokens(ids, logprobs if self._wants_logprobs else None)
        end = read_finish(complete)
        if more and isinstance(end, Finish):
            end = with_outputs(end, more, self._pieces)
        self._report(end)

    def _report_prompt(
        self, message: pb.GenerateStreamChunk | pb.GenerateComplete, more: Outputs | None
    ) -> None:
        if self._has_images:
            self._listener.on_prompt_length(message.prompt_tokens)
        logprobs = read_input_logprobs(message.input_logprobs) if self._wants_logprobs else None
        self._listener.on_prompt(
            message.cached_tokens, logprobs, more.weight_version if more else None
        )


def read_output_logprobs(message: pb.OutputLogProbs, ids: list[int], start: int = 0) -> Logprobs:
    top, selected = message.top_logprobs, message.token_ids_logprobs
    if not ids:  # Asked for no tokens, a decode engine still scores the one that prefill drew.
        return Logprobs([], [], selected=_rows(selected[start:]))
    return Logprobs(
        message.token_logprobs[start:],
        message.token_ids[start:],
        _rows(top[start:]) if top else [],
        _rows(selected[start:]) if selected else [],
    )


def read_input_logprobs(message: pb.InputLogProbs) -> Logprobs | None:
    if not (entries := message.token_logprobs):
        return None
    top: Sequence[Row] = []
    if rows := message.top_logprobs:
        # The first position's empty row can have been left out.
        first: list[Row] = [([], [])] if len(rows) == len(entries) - 1 else []
        top = read_column(rows, _rows, len(rows[-1].values), first=first)
    return Logprobs(read_column(entries, _values), message.token_ids[:], top)


def _values(entries: Iterable[pb.InputTokenLogProb]) -> list[float | None]:
    return [entry.value if entry.HasField("value") else None for entry in entries]


def read_finish(complete: pb.GenerateComplete) -> Finish | WorkerError:
    which = complete.WhichOneof("matched_stop")
    reason, matched = complete.finish_reason, getattr(complete, which) if which else None
    if reason.startswith("{"):
        details = _legacy_details(reason)
        reason, matched = details.get("type"), details.get("matched", matched)
        if isinstance(status := details.get("status_code"), int) and 400 <= status <= 599:
            return WorkerError(status, str(details.get("message") or "the worker aborted"))
    if reason not in ("stop", "length", "abort"):
        return WorkerError(502, f"the worker ended the request with {complete.finish_reason!r}")
    return Finish(reason, matched, complete.completion_tokens or None)  # type: ignore[arg-type]


def _legacy_details(text: str) -> Any:
    """Older servers sent the engine's whole finish object as JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return {}


def _rows(rows: Iterable[pb.TopLogProbs]) -> list[Row]:
    return [(row.values[:], row.token_ids[:]) for row in rows]
