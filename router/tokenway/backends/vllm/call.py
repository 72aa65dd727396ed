"""One running Generate call, and the reading of its messages."""

from collections.abc import Iterable, Sequence
from functools import partial
from operator import itemgetter

from google.protobuf.message import DecodeError
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tokenway.backends.grpc.call import GrpcCall, SendAbort
from tokenway.backends.transports.interface import Transport
from tokenway.backends.vllm.requests import Connector, encode_request
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.lazy_bytes import read_column
from tokenway_pipeline.ports.engine import EngineListener, EngineRequest, Finish, Logprobs, Row

SERVICE = "/vllm.grpc.engine.VllmEngine/"
_GENERATE = SERVICE + "Generate"
_parse = pb.GenerateResponse.FromString


class GenerateCall(GrpcCall):
    __slots__ = ("_decodes", "_handoff", "_has_images", "_logprobs", "_received")

    def __init__(
        self,
        request: EngineRequest,
        listener: EngineListener,
        transport: Transport,
        send_abort: SendAbort,
        connector: Connector,
    ) -> None:
        super().__init__(request.id, listener, send_abort)
        self._logprobs = request.logprobs
        self._has_images = bool(request.images)
        self._received = 0
        self._decodes = request.handoff is not None
        self._handoff = ""
        if request.bootstrap is not None and not self._decodes:
            request, self._handoff = connector.prefill_leg(request, request.bootstrap)
        self._stream = transport.open(_GENERATE, encode_request(request), self, request.trace)

    def on_message(self, message: bytes) -> None:
        if not self._open:
            return
        try:
            response = _parse(message)
        except DecodeError:
            self._reject_message()
            return
        chunk = response.chunk
        if ids := chunk.token_ids[:]:
            if not self._received:
                self._report_prompt(chunk)
            self._received += len(ids)
            options = self._logprobs
            logprobs = read_output_logprobs(chunk.output_logprobs, options.top) if options else None
            self._listener.on_tokens(ids, logprobs)
        elif response.HasField("complete"):
            self._on_complete(response.complete)
        elif not self._received:
            self._report_prompt(chunk)

    def _on_complete(self, complete: pb.GenerateComplete) -> None:
        # Before the listener hears of it, so that nothing aborts a request that has ended.
        self._open = False
        self._report_prompt(complete)
        # Its ids and its count are the last chunk's. Only if they are all chunks' can it hold more.
        if ids := complete.output_ids[self._received :]:
            options, columns = self._logprobs, complete.output_logprobs
            logprobs = (
                read_output_logprobs(columns, options.top, self._received) if options else None
            )
            self._listener.on_tokens(ids, logprobs)
        match reason := complete.finish_reason:
            case "stop" | "length" | "abort":
                which = complete.WhichOneof("matched_stop")
                matched = getattr(complete, which) if which else None
                handoff = self._handoff or complete.kv_transfer_params_json
                self._listener.on_finish(Finish(reason, matched, handoff=handoff))
            case _:  # As "error", when the KV cache could not be fetched.
                error = WorkerError(502, f"the worker ended the request with {reason!r}")
                self._listener.on_error(error)

    def _report_prompt(self, message: pb.GenerateStreamChunk | pb.GenerateComplete) -> None:
        if self._has_images:
            self._listener.on_prompt_length(message.prompt_tokens)
        if self._decodes:  # It can count all that prefill sent it as cached.
            return
        options, logprobs = self._logprobs, None
        if options is not None and options.prompt_start is not None:
            logprobs = read_input_logprobs(
                message.input_logprobs, options.top, options.prompt_start
            )
        self._listener.on_prompt(message.cached_tokens, logprobs, None)


def read_output_logprobs(message: pb.OutputLogProbs, top: int, start: int = 0) -> Logprobs:
    rows = _likeliest(message.top_logprobs[start:], top)
    return Logprobs(message.token_logprobs[start:], message.token_ids[start:], rows)


def read_input_logprobs(message: pb.InputLogProbs, top: int, start: int) -> Logprobs | None:
    """vLLM scores the whole prompt. As with SGLang, the position `start` itself has no value."""
    if not message.token_ids:
        return None
    values = read_column(message.token_logprobs, _values, first=[None], start=start + 1)
    rows: Sequence[Row] = []
    if top:
        read = partial(_likeliest, count=top)
        rows = read_column(message.top_logprobs, read, top, first=[([], [])], start=start + 1)
    return Logprobs(values, message.token_ids[start:], rows)


def _values(entries: Iterable[pb.InputTokenLogProb]) -> list[float | None]:
    return [entry.value if entry.HasField("value") else None for entry in entries]


def _likeliest(rows: Iterable[pb.TopLogProbs], count: int) -> list[Row]:
    """A row opens with the position's own token, however unlikely it was."""
    ranked = (
        sorted(zip(row.values, row.token_ids, strict=False), key=itemgetter(0), reverse=True)[
            :count
        ]
        for row in rows
    )
    return [([value for value, _ in row], [token for _, token in row]) for row in ranked]
