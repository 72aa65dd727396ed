"""Finds the samples in a reply that a worker wrote, and the failure that its 200 can hide."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.lazy_bytes import PIECE_BYTES
from tokenway_pipeline.relay.events import split_events
from tokenway_pipeline.relay.rules import RelayRules

# Stands for the `sglext` of an OpenAI reply, which the engine leaves out when it has no rows.
SGLEXT_INDEX = -1

_SHORT_BYTES = 4096
# The lists whose entries are checked or merged.
_READ_COLUMNS = ("output_ids", "response_token_ids", "output_token_logprobs", "token_logprobs")
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode

# The types of event that an engine sends before it knows whether it will serve the request.
_PREAMBLE = ("response.created", "response.queued", "response.in_progress", "message_start", "ping")
# For errors that give no status. Anthropic's have only a type.
_STATUS_OF_TYPE = {
    "request_timeout_error": 408,
    "rate_limit_error": 429,
    "api_error": 500,
    "server_error": 500,
    "overloaded_error": 503,
}
# SGLang gives every failed response one code, an aborted or a wrong request's too.
_SHED = re.compile(r"queue is full|higher priority request|waiting timeout reached")


@dataclass(frozen=True, slots=True)
class Part:
    """One sample's share of a reply or an event. Its dicts are the document's own."""

    index: int
    body: dict[str, Any]  # a GenerateResponse, or a choice
    meta: dict[str, Any]  # where its tensors are
    prompt_tokens: int | None
    completion_tokens: int | None

    @property
    def finish(self) -> Any:
        finish = self.body.get("finish_reason") or self.meta.get("finish_reason")
        return finish if isinstance(finish, dict) else {"type": finish}


def parse(text: bytes, *, keeps_raw: bool = False) -> Any:
    """A long text is parsed in many calls, so that a thread which does it lets the loop run.

    With `keeps_raw`, its lists that the relay only counts or passes on stay as `Raw` JSON.
    """
    try:
        if len(text) > PIECE_BYTES:
            return _parse_long(msgspec.Raw(text.strip()), "choices", keeps_raw)
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise WorkerError(502, f"the worker's reply is not valid JSON: {error}") from None


def _parse_long(text: msgspec.Raw, key: str, keeps_raw: bool) -> Any:
    opening = bytes(memoryview(text)[:1])
    if len(text) <= _SHORT_BYTES or key in _READ_COLUMNS or opening not in (b"{", b"["):
        return msgspec.json.decode(text)
    if opening == b"{":
        fields = _split_object(text).items()
        return {name: _parse_long(value, name, keeps_raw) for name, value in fields}
    if keeps_raw and key != "choices":
        return text if key.startswith("input_") else _split_array(text)
    return [_parse_long(item, key, keeps_raw) for item in _split_array(text)]


def parts_of(document: Any) -> list[Part]:
    if isinstance(document, list):
        return [_part(item, i) for i, item in enumerate(document) if isinstance(item, dict)]
    if not isinstance(document, dict):
        return []
    if not isinstance(choices := document.get("choices"), list):
        return [_part(document, 0)] if "meta_info" in document else []
    parts = [_part(choice, i) for i, choice in enumerate(choices) if isinstance(choice, dict)]
    if isinstance(sglext := document.get("sglext"), dict):
        # It belongs to the first choice. Only with one choice does the usage give its counts.
        usage = _object(document, "usage") if len(choices) <= 1 else {}
        counts = (_count(usage, "prompt_tokens"), _count(usage, "completion_tokens"))
        ending = {"finish_reason": parts[0].finish} if parts else {}
        parts.append(Part(SGLEXT_INDEX, ending, sglext, *counts))
    return parts


def failure_in(document: Any) -> WorkerError | None:
    """A reply with status 200 can hold an error, or an abort that stands for one."""
    if isinstance(document, dict) and (error := document.get("error")):
        details = error if isinstance(error, dict) else {"message": error}
        return _failure(details.get("code"), details) or _failure(502, details)
    finishes = (part.finish for part in parts_of(document))
    return next(filter(None, (_failure(f.get("status_code"), f) for f in finishes)), None)


def _failure(status: object, details: dict[str, Any]) -> WorkerError | None:
    if isinstance(status, int) and 400 <= status <= 599:
        return WorkerError(status, str(details.get("message") or "the worker gave no reason"))
    return None


def _part(body: dict[str, Any], position: int) -> Part:
    meta, index = _object(body, "meta_info"), _count(body, "index")
    counts = (_count(meta, "prompt_tokens"), _count(meta, "completion_tokens"))
    return Part(position if index is None else index, body, meta, *counts)


def _object(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _count(parent: dict[str, Any], key: str) -> int | None:
    value = parent.get(key)
    return value if isinstance(value, int) else None


class OpeningError(WorkerError):
    """The stream began with a failure that another worker might not have."""


def has_opened(rules: RelayRules, events: bytes) -> bool:
    """False while there is only a preamble. Any other refusal is the client's to read."""
    if rules.generates and b'"error"' not in events and b'"status_code"' not in events:
        return True
    for event, payload in split_events(events):
        if payload is None:
            if b"data:" in event:
                return True
            continue
        try:
            document = parse(payload, keeps_raw=True)
        except WorkerError:
            return True
        if document.get("type") not in _PREAMBLE:
            if (failure := _opening_failure(document)) and failure.is_transient:
                raise OpeningError(failure.status, failure.message)
            return True
    return False


def _opening_failure(document: dict[str, Any]) -> WorkerError | None:
    match document:
        case {"type": "response.failed", "response": {"error": {"message": str(message)}}}:
            return WorkerError(503, message) if _SHED.search(message) else None
        case {"error": {"code": int()}} | {"meta_info": _}:
            return failure_in(document)
        case {"error": {"type": str(kind), "message": str(message)}}:
            return WorkerError(_STATUS_OF_TYPE.get(kind, 400), message)
    return None
