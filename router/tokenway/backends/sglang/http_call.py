"""One streamed `/generate` with `input_ids`: writes its request, and reports its events."""

import math
from array import array
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import msgspec

from tokenway.backends.sglang.http_events import Event, EventReader, Meta, decode_event
from tokenway_pipeline.base.errors import RelayedError, WorkerError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.lazy_bytes import read_column
from tokenway_pipeline.model.packed_ids import as_json
from tokenway_pipeline.ports.engine import (
    EngineCall,
    EngineListener,
    EngineRequest,
    Finish,
    Logprobs,
    Row,
    Rows,
    VersionSpan,
)
from tokenway_pipeline.ports.engine_http import RelayListener, RelayRequest

# A logprob, its token's id, and its text. JSON has null for minus infinity.
_Entry = tuple[float | None, int, Any]
_read_ids = msgspec.json.Decoder(list[int] | None).decode
_read_entries = msgspec.json.Decoder(list[_Entry] | None).decode
_read_rows = msgspec.json.Decoder(list[list[_Entry] | None] | None).decode
_split_rows = msgspec.json.Decoder(list[msgspec.Raw] | None).decode
_read_masks = msgspec.json.Decoder(list[list[int] | None] | None).decode
_read_mask_logprobs = msgspec.json.Decoder(list[list[float | None] | float | None] | None).decode
_read_states = msgspec.json.Decoder(list[list[list[float] | float]] | None).decode
_LONGEST_MESSAGE = 2000


class GenerateCall:
    """It is the listener of an HTTP request, and the pipeline's handle on it."""

    __slots__ = (
        "_http",
        "_is_cumulative",
        "_listener",
        "_open",
        "_owes_prompt",
        "_reader",
        "_received",
        "_request",
        "_version",
        "_wants_masks",
    )

    def __init__(
        self,
        request: EngineRequest,
        listener: EngineListener,
        post: Callable[[RelayRequest, RelayListener], EngineCall],
        context_length: int | None,
        *,
        is_cumulative: bool,
    ) -> None:
        self._request = request
        self._listener = listener
        self._is_cumulative = is_cumulative
        self._reader = EventReader(is_cumulative=is_cumulative)
        logprobs = request.logprobs
        self._owes_prompt = logprobs is not None and logprobs.prompt_start is not None
        self._wants_masks = request.extras is not None and request.extras.sampling_mask is not None
        self._received = 0
        self._version: object = None
        self._open = True
        body = _encode_request(request, context_length)
        self._http = post(RelayRequest("/generate", body, dict(request.trace), [request.id]), self)

    def cancel(self) -> None:
        if self._open:
            self._open = False
            self._http.cancel()

    def abort(self) -> None:
        if self._open:
            self._http.abort()

    def pause(self) -> None:
        if self._open:
            self._http.pause()

    def resume(self) -> None:
        self._http.resume()

    def on_head(self, status: int, headers: Mapping[str, str], is_stream: bool) -> None:
        if not is_stream:
            self._give_up(WorkerError(502, "the worker did not answer /generate with a stream"))

    def on_data(self, data: bytes) -> None:
        for line in self._reader.lines(data):
            if not self._open:
                return
            try:
                self._take(self._reader.read(line), line)
            except WorkerError as error:
                self._give_up(error)
            except (ValueError, TypeError, RecursionError):
                self._give_up(WorkerError(502, "the worker sent a malformed event"))

    def on_end(self) -> None:
        self.on_error(WorkerError(502, "the worker's stream ended unfinished"))

    def on_error(self, error: WorkerError) -> None:
        if self._open:
            self._close()
            self._listener.on_error(_unwrap(error) if isinstance(error, RelayedError) else error)

    def _give_up(self, error: WorkerError) -> None:
        if self._open:
            self.cancel()
            self._listener.on_error(error)

    def _close(self) -> None:
        """The rest of the body is still read, so that the connection serves another request."""
        self._open = False
        self._http.resume()

    def _take(self, event: Event, line: bytes) -> None:
        meta, request = event.meta_info, self._request
        if meta is None:
            return self.on_error(_failure(event.error))
        reason = meta.finish_reason
        if reason and reason.status_code and reason.status_code >= 400:
            return self.on_error(_failure({"code": reason.status_code, "message": reason.message}))
        ids = _read_ids(event.output_ids) or []
        most = None if self._is_cumulative else self._most_new_tokens(meta, len(ids))
        ids, logprobs, finish = ids[:most], None, None
        if request.logprobs or self._wants_masks:
            logprobs = _read_output(meta, most, has_ids=bool(ids))
        prompt = _read_prompt(meta) if self._owes_prompt else None
        if reason:
            finish = _read_finish(request, meta, self._received + len(ids), line)
            # Before the listener hears of it, so that nothing aborts a request that has ended.
            self._close()
        if not self._received or prompt or meta.weight_version != self._version:
            self._report_prompt(meta, prompt)
        self._received += len(ids)
        self._listener.on_tokens(ids, logprobs)
        if finish:
            self._listener.on_finish(finish)
        return None

    def _most_new_tokens(self, meta: Meta, sent: int) -> int | None:
        """An incremental stream repeats old entries after the new when a queued request ends."""
        if meta.completion_tokens is None or sent <= meta.completion_tokens - self._received > 0:
            return None
        if meta.finish_reason and meta.finish_reason.type == "abort":
            return max(0, meta.completion_tokens - self._received)
        if sent:
            raise WorkerError(502, "the worker's stream holds more tokens than it counts")
        return None

    def _report_prompt(self, meta: Meta, logprobs: Logprobs | None) -> None:
        if self._request.images:
            self._listener.on_prompt_length(meta.prompt_tokens or 0)
        self._owes_prompt = self._owes_prompt and logprobs is None
        version = self._version = meta.weight_version
        label = None if version is None else str(version)
        self._listener.on_prompt(meta.cached_tokens or 0, logprobs, label)


def _read_output(meta: Meta, most: int | None, *, has_ids: bool) -> Logprobs:
    selected = _rows(meta.output_token_ids_logprobs)[:most]
    if not has_ids:  # Asked for no tokens, the engine still scores the position after the prompt.
        return Logprobs([], [], selected=selected)
    values, ids = _row((_read_entries(meta.output_token_logprobs) or [])[:most])
    masks = []
    if mask_ids := _read_masks(meta.output_token_sampling_mask):
        scores = _read_mask_logprobs(meta.output_token_sampling_logprobs) or []
        for kept, score in zip(mask_ids[:most], scores, strict=False):
            each = score if isinstance(score, list) else [score]
            masks.append(([-math.inf if one is None else one for one in each], kept or []))
    return Logprobs(values, ids, _rows(meta.output_top_logprobs)[:most], selected, masks)


def _read_prompt(meta: Meta) -> Logprobs | None:
    if not (entries := _read_entries(meta.input_token_logprobs)):
        return None
    values, ids = _row(entries)
    rows = _split_rows(meta.input_top_logprobs) or []
    top = read_column(rows, _each_row, len(_read_entries(rows[-1]) or ()) if rows else 0)
    return Logprobs([entries[0][0], *values[1:]], ids, top)


def _each_row(rows: list[msgspec.Raw]) -> list[Row]:
    return [_row(_read_entries(row) or []) for row in rows]


def _row(entries: list[_Entry]) -> Row:
    values = [-math.inf if entry[0] is None else entry[0] for entry in entries]
    return values, [entry[1] for entry in entries]


def _rows(raw: msgspec.Raw) -> list[Row]:
    return [_row(entries or []) for entries in _read_rows(raw) or ()]


def _read_finish(request: EngineRequest, meta: Meta, received: int, line: bytes) -> Finish:
    reason = meta.finish_reason
    assert reason is not None
    if reason.type not in ("stop", "length", "abort"):
        raise WorkerError(502, f"the worker ended the request with {reason.type[:200]!r}")
    spans = meta.weight_versions or ()
    return Finish(
        reason.type,  # type: ignore[arg-type]
        reason.matched if isinstance(reason.matched, int | str) else None,
        meta.completion_tokens,
        rows=_read_tensors(request, meta, received, line) if request.extras else None,
        weight_versions=[VersionSpan(str(span.version), span.start, span.end) for span in spans],
    )


def _read_tensors(
    request: EngineRequest, meta: Meta, received: int, line: bytes
) -> dict[str, Rows]:
    """They come without a shape, and end before the last token, which was never fed back in."""
    extras, prompt_length = request.extras, meta.prompt_tokens or len(request.prompt_ids)
    assert extras is not None
    end, tensors = prompt_length + received - 1, {}
    for name, data, start, layers in (
        ("routed_experts", meta.routed_experts, extras.routed_experts_start, None),
        ("indexer_topk", meta.indexer_topk, 0, meta.indexer_topk_num_layers),
    ):
        if data is None or start is None:
            continue
        if request.bootstrap and received > 1 and start < prompt_length:
            # Older decode engines put garbage rows for the prompt before their own.
            tensors[name] = Rows(start, (), data, end)
        elif count := max(0, end - start):
            width, rest = divmod(len(data), 4 * count * (layers or 1))
            if width and not rest:
                tensors[name] = Rows(start, [count, *([layers] if layers else ()), width], data)
        else:
            tensors[name] = Rows(start, [0], b"")
    if extras.hidden_states and (whole := decode_event(line[len(b"data:") :]).meta_info):
        # The prompt's rows are one entry. It lacks those of a prefix that was cached.
        vectors: list[Any] = []
        for entry in _read_states(whole.hidden_states) or ():
            vectors += [entry] if entry and isinstance(entry[0], float) else entry
        if vectors:
            data = array("f", chain.from_iterable(vectors)).tobytes()
            start = max(end, prompt_length) - len(vectors)
            tensors["hidden_states"] = Rows(start, [len(vectors), len(vectors[0])], data)
    return tensors


def _failure(error: object, status: object = None) -> WorkerError:
    details = error if isinstance(error, dict) else {"message": error}
    status = status or details.get("code")
    message = str(details.get("message") or details.get("detail") or f"status {status}")
    # The router wrote this request, so a missing route or a wrong key is not the client's fault.
    if not isinstance(status, int) or not 400 <= status <= 599 or 401 <= status <= 405:
        status = 502
    prefix = "the worker failed: " if status >= 500 else ""
    return WorkerError(status, prefix + message[:_LONGEST_MESSAGE])


def _unwrap(error: RelayedError) -> WorkerError:
    """The client's API may not be SGLang's, so it gets only the message."""
    try:
        body = msgspec.json.decode(error.content, type=dict[str, Any])
    except (ValueError, RecursionError):
        body = {}
    return _failure(body.get("error") or body, error.status)


def _encode_request(request: EngineRequest, context_length: int | None) -> bytes:
    body: dict[str, Any] = {
        "rid": request.id,
        "input_ids": msgspec.Raw(as_json(request.prompt_ids)),
        "sampling_params": _sampling_params(request, context_length),
        "stream": True,
    }
    optional: dict[str, Any] = {
        "lora_path": request.lora,
        "require_reasoning": request.sampling.require_reasoning,
        "image_data": [image.url.decode() for image in request.images],
    }
    if request.dp_rank is not None:
        body["routed_dp_rank"] = request.dp_rank
    if logprobs := request.logprobs:
        start = logprobs.prompt_start
        body |= {"return_logprob": True, "logprob_start_len": -1 if start is None else start}
        optional |= {"top_logprobs_num": logprobs.top, "token_ids_logprob": logprobs.token_ids}
    if extras := request.extras:
        optional |= {
            "return_routed_experts": extras.routed_experts_start is not None,
            "routed_experts_start_len": extras.routed_experts_start,
            "return_indexer_topk": extras.indexer_topk,
            # All of them, since the engine's last token can lie past the router's stop.
            "return_hidden_states": extras.hidden_states is not None,
            "return_sampling_mask": extras.sampling_mask is not None,
            "sampling_logprobs_mode": extras.sampling_mask == "support" and "support",
        }
    if request.priority is not None:
        body["priority"] = request.priority
    if keys := request.cache_keys:
        optional |= {"cache_salt": keys.cache_salt, "extra_key": keys.extra_key}
    if pair := request.bootstrap:
        body |= {
            "bootstrap_host": pair.host,
            "bootstrap_port": pair.port,
            "bootstrap_room": pair.room,
        }
    return encode(body | {name: value for name, value in optional.items() if value})


def _sampling_params(request: EngineRequest, context_length: int | None) -> dict[str, Any]:
    """Every number is written out, since the engine's own defaults depend on the route."""
    sampling, most = request.sampling, request.sampling.max_new_tokens
    # The server refuses a budget past the context, even one that is only a default.
    if most and context_length and most >= (room := context_length - len(request.prompt_ids)):
        most = None if request.images else room  # Only the server knows what images leave.
    params: dict[str, Any] = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "max_new_tokens": most,
        "min_new_tokens": sampling.min_new_tokens,
        "ignore_eos": sampling.ignore_eos,
    }
    optional = {
        "stop": request.stop_strings,
        "stop_token_ids": sampling.stop_token_ids,
        "logit_bias": sampling.logit_bias,
        "custom_params": sampling.custom_params,
        "stream_interval": request.stream_interval,
    }
    if sampling.seed is not None:
        params["sampling_seed"] = sampling.seed
    if sampling.constraint:
        params[sampling.constraint.kind] = sampling.constraint.text
    return params | {name: value for name, value in optional.items() if value}
