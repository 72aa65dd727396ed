"""One Generate call of `sglang.api.v1`: reads its messages, and writes its request."""

from collections.abc import Iterable

import msgspec
from google.protobuf.message import DecodeError
from grpc import StatusCode

from tokenway.backends.grpc.call import GrpcCall, SendAbort, nested
from tokenway.backends.transports.interface import Transport
from tokenway.protos import sglang_api_pb2 as pb
from tokenway_pipeline.base.errors import EngineTimeoutError, WorkerError
from tokenway_pipeline.base.lazy_bytes import read_column
from tokenway_pipeline.base.limits import MAX_INT32
from tokenway_pipeline.ports.engine import EngineListener, EngineRequest, Finish, Logprobs, Row

SERVICE = "/sglang.api.v1.SglangService/"
_GENERATE = SERVICE + "Generate"
# The server reports an abort as this failure, whoever asked for it.
_ABORTED = 499
# How it ends a call whose next message, the first included, takes longer than it will wait.
_TIMED_OUT = (StatusCode.DEADLINE_EXCEEDED, "Stream chunk timed out")
_IMAGE_URL = (
    pb.Request.IMAGE_DATA_FIELD_NUMBER,
    pb.Media.MANY_FIELD_NUMBER,
    pb.Media.List.ITEMS_FIELD_NUMBER,
    pb.Media.Entry.VALUE_FIELD_NUMBER,
    pb.Media.Source.URL_FIELD_NUMBER,
)
_parse = pb.Item.FromString


class GenerateCall(GrpcCall):
    __slots__ = (
        "_has_images",
        "_is_cumulative",
        "_owes_prompt",
        "_received",
        "_version",
        "_wants_logprobs",
    )

    def __init__(
        self,
        request: EngineRequest,
        encoded: bytes,
        listener: EngineListener,
        transport: Transport,
        send_abort: SendAbort,
        *,
        is_cumulative: bool,
    ) -> None:
        super().__init__(request.id, listener, send_abort)
        logprobs = request.logprobs
        self._wants_logprobs = logprobs is not None
        self._owes_prompt = logprobs is not None and logprobs.prompt_start is not None
        self._is_cumulative = is_cumulative
        self._has_images = bool(request.images)
        self._received = 0
        self._version = ""
        self._stream = transport.open(_GENERATE, encoded, self, request.trace)

    def cancel(self) -> None:
        # The reset is enough. An Abort that met the request on its way in would leave it running.
        if self._open:
            self._open = False
            self._stream.cancel()

    def on_message(self, message: bytes) -> None:
        if not self._open:
            return
        try:
            item = _parse(message)
        except DecodeError:
            self._reject_message()
            return
        if item.HasField("error"):
            self._open = False
            self._report(_read_failure(item.error.error.code, item.error.error.message))
            return
        frame = item.frame
        meta = frame.meta_info
        is_last = meta.HasField("finish_reason")
        # Before the listener hears of it, so that nothing aborts a request that has ended.
        self._open = not is_last
        if meta.weight_version != self._version or not self._received or self._owes_prompt:
            self._report_prompt(meta)
        start = self._received if self._is_cumulative else 0
        ids = frame.output_ids.ids[start:]
        self._received += len(ids)
        logprobs = _read_output(meta, start, len(ids)) if self._wants_logprobs else None
        self._listener.on_tokens(ids, logprobs)
        if is_last:
            self._listener.on_prompt(meta.cached_tokens, None, meta.weight_version)
            self._report(_read_finish(meta))

    def _ends_when_aborted(self) -> bool:
        return True

    def _ended_unfinished(self, code: StatusCode, details: str) -> None:
        if (code, details) == _TIMED_OUT:
            message = "the worker's wait for output ran out; raise --grpc-response-timeout-secs"
            self._listener.on_error(EngineTimeoutError(message))
        else:
            super()._ended_unfinished(code, details)

    def _report_prompt(self, meta: pb.Meta) -> None:
        if self._has_images:
            self._listener.on_prompt_length(meta.prompt_tokens)
        logprobs, self._version = None, meta.weight_version
        if self._owes_prompt and (entries := meta.input_token_logprobs.entries):
            self._owes_prompt = False
            rows = meta.input_top_logprobs
            top = read_column(rows, _rows, len(rows[-1].row.entries) if rows else 0)
            ids = [entry.token_id for entry in entries]
            logprobs = Logprobs(read_column(entries, _values), ids, top)
        self._listener.on_prompt(meta.cached_tokens, logprobs, meta.weight_version)


def _read_output(meta: pb.Meta, start: int, count: int) -> Logprobs:
    # A request that only scores its prompt gets a top row for the token that it did not take.
    top = meta.output_top_logprobs[start : start + count]
    entries = meta.output_token_logprobs.entries[start:]
    return _read_logprobs(entries, top, meta.output_token_ids_logprobs[start:])


def _read_logprobs(
    entries: Iterable[pb.Logprob], top: Iterable[pb.Row], selected: Iterable[pb.Row]
) -> Logprobs:
    ids = [entry.token_id for entry in entries]
    return Logprobs(_values(entries), ids, _rows(top), _rows(selected))


def _values(entries: Iterable[pb.Logprob]) -> list[float | None]:
    return [entry.logprob if entry.HasField("logprob") else None for entry in entries]


def _rows(rows: Iterable[pb.Row]) -> list[Row]:
    return [
        ([entry.logprob for entry in entries], [entry.token_id for entry in entries])
        for entries in (row.row.entries for row in rows)
    ]


def _read_finish(meta: pb.Meta) -> Finish | WorkerError:
    finish, count = meta.finish_reason, meta.completion_tokens
    match finish.WhichOneof("kind"):
        case "stop":
            matched = finish.stop.matched
            which = matched.WhichOneof("value")
            return Finish("stop", getattr(matched, which) if which else None, count)
        case "length":
            return Finish("length", None, count)
        case "abort":
            return _read_failure(finish.abort.status_code or _ABORTED, finish.abort.message)
    return WorkerError(502, f"the worker ended the request with {finish.unknown[:200]!r}")


def _read_failure(status: int, message: str) -> Finish | WorkerError:
    if status == _ABORTED:
        return Finish("abort")
    return WorkerError(status if 400 <= status <= 599 else 502, message or "the worker failed")


def encode_request(request: EngineRequest, context_length: int | None) -> bytes:
    message = pb.Request(stream=True, require_reasoning=request.sampling.require_reasoning)
    message.rid.one = request.id
    message.input_ids.one.ids.extend(list(request.prompt_ids))
    message.sampling_params.one.CopyFrom(_sampling(request, context_length))
    if logprobs := request.logprobs:
        message.return_logprob.one = True
        message.top_logprobs_num.one = logprobs.top
        start = logprobs.prompt_start
        message.logprob_start_len.one = -1 if start is None else start
        if logprobs.token_ids:
            message.token_ids_logprob.one.ids.extend(logprobs.token_ids)
    if bootstrap := request.bootstrap:
        message.bootstrap_host.value.one = bootstrap.host
        message.bootstrap_port.value.one = bootstrap.port
        message.bootstrap_room.value.one = bootstrap.room
    if request.priority is not None:
        message.priority = request.priority
    if keys := request.cache_keys:
        if keys.cache_salt:
            message.cache_salt.one = keys.cache_salt
        if keys.extra_key:
            message.extra_key.one = keys.extra_key
    parts = [message.SerializeToString()]
    for image in request.images:
        parts += nested([image.url], *_IMAGE_URL)
    return b"".join(parts)


def _sampling(request: EngineRequest, context_length: int | None) -> pb.Sampling:
    sampling = request.sampling
    params = pb.Sampling(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        repetition_penalty=sampling.repetition_penalty,
        min_new_tokens=sampling.min_new_tokens,
        ignore_eos=sampling.ignore_eos,
        logit_bias=sampling.logit_bias,
        sampling_seed=sampling.seed,
        stream_interval=request.stream_interval,
    )
    most = sampling.max_new_tokens
    # The server refuses a budget past the context, even one that is only a default.
    room = context_length - len(request.prompt_ids) if context_length else MAX_INT32
    if most is None or (request.images and most >= room):  # Only it knows what images leave.
        params.use_remaining_context = True
    else:
        params.max_new_tokens = min(most, room)
    if request.stop_strings:
        params.stop.many.items.extend(request.stop_strings)
    if sampling.stop_token_ids:
        params.stop_token_ids.items.extend(sampling.stop_token_ids)
    if constraint := sampling.constraint:
        setattr(params, constraint.kind, constraint.text)
    if sampling.custom_params:
        params.custom_params = msgspec.json.encode(sampling.custom_params).decode()
    return params
