"""One running Generate call."""

from collections.abc import Callable

from google.protobuf.message import DecodeError
from grpc import StatusCode
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends.grpc_shared.call import GrpcCall
from tokenway.backends.sglang_grpc.extension import read_masks, read_outputs, with_rows
from tokenway.backends.sglang_grpc.outputs import (
    read_finish,
    read_input_logprobs,
    read_output_logprobs,
)
from tokenway.backends.sglang_grpc.requests import encode_request
from tokenway.backends.transports.interface import Transport
from tokenway.protos.worker_extension_pb2 import Outputs
from tokenway_pipeline.engine import EngineListener, EngineRequest, Finish

SERVICE = "/sglang.grpc.scheduler.SglangScheduler/"
_GENERATE = SERVICE + "Generate"
# How the Python servicer ends a request that someone aborted before it ran.
_ABORTED_IN_THE_QUEUE = "Request aborted"
_parse = pb.GenerateResponse.FromString


class GenerateCall(GrpcCall):
    __slots__ = (
        "_is_extended",
        "_received",
        "_rows_received",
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
        send_abort: Callable[[str], None],
        is_extended: bool,
    ) -> None:
        super().__init__(request.id, listener, send_abort)
        self._wants_logprobs = request.logprobs is not None
        self._wants_masks = request.extras is not None and request.extras.sampling_mask is not None
        self._wants_only_ids = not (self._wants_logprobs or self._wants_masks)
        self._wants_extras = request.extras is not None
        self._is_extended = is_extended
        self._received = 0
        self._rows_received = 0
        self._stream = transport.open(_GENERATE, encode_request(request), self, request.trace)

    def on_message(self, message: bytes) -> None:
        if not self._open:
            return
        try:
            response = _parse(message)
            # Nearly every message: more ids for a request that wants nothing else.
            if self._wants_only_ids and self._received and (ids := response.chunk.token_ids[:]):
                self._received += len(ids)
                self._listener.on_tokens(ids, None)
                return
            is_chunk = response.HasField("chunk")
            has_more = self._wants_extras or not self._received
            more = read_outputs(message) if self._is_extended and has_more else None
        except DecodeError:
            self._reject_message()
            return
        if is_chunk:
            self._on_chunk(response.chunk, more)
        elif response.HasField("complete"):
            self._on_complete(response.complete, more)

    def _ended_unfinished(self, code: StatusCode, details: str) -> None:
        if code is StatusCode.INTERNAL and details == _ABORTED_IN_THE_QUEUE:
            self._listener.on_finish(Finish("abort"))
        else:
            super()._ended_unfinished(code, details)

    def _on_chunk(self, chunk: pb.GenerateStreamChunk, more: Outputs | None) -> None:
        if not self._received or (self._wants_logprobs and chunk.HasField("input_logprobs")):
            self._report_prompt(chunk, more)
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
        finish = read_finish(complete)
        if isinstance(finish, Finish):
            self._listener.on_finish(with_rows(finish, more) if more else finish)
        else:
            self._listener.on_error(finish)

    def _report_prompt(
        self, message: pb.GenerateStreamChunk | pb.GenerateComplete, more: Outputs | None
    ) -> None:
        logprobs = read_input_logprobs(message.input_logprobs) if self._wants_logprobs else None
        self._listener.on_prompt(
            message.cached_tokens, logprobs, more.weight_version if more else None
        )
