"""Reads the start of a worker's stream, where a status of 200 can hide a refusal."""

import re
from typing import Any

from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.preparation.prepared import Route
from tokenway_pipeline.processing.relay.documents import failure_in, parse
from tokenway_pipeline.processing.relay.events import split_events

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


class OpeningError(WorkerError):
    """The stream began with a failure that another worker might not have."""


def has_opened(route: Route, events: bytes) -> bool:
    """False while there is only a preamble. Any other refusal is the client's to read."""
    if route.generates and b'"error"' not in events and b'"status_code"' not in events:
        return True
    for event, payload in split_events(events):
        if payload is None:
            if b"data:" in event:
                return True
            continue
        try:
            document = parse(payload)
        except WorkerError:
            return True
        if document.get("type") not in _PREAMBLE:
            if (failure := _failure(document)) and failure.is_transient:
                raise OpeningError(failure.status, failure.message)
            return True
    return False


def _failure(document: dict[str, Any]) -> WorkerError | None:
    match document:
        case {"type": "response.failed", "response": {"error": {"message": str(message)}}}:
            return WorkerError(503, message) if _SHED.search(message) else None
        case {"error": {"code": int()}} | {"meta_info": _}:
            return failure_in(document)
        case {"error": {"type": str(kind), "message": str(message)}}:
            return WorkerError(_STATUS_OF_TYPE.get(kind, 400), message)
    return None
