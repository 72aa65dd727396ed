"""Reads the parts of a GenerateResponse into the pipeline's own types."""

import json
from collections.abc import Iterable
from typing import Any

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway_pipeline.engine import Finish, Logprobs, Row
from tokenway_pipeline.errors import WorkerError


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
    values = [entry.value if entry.HasField("value") else None for entry in message.token_logprobs]
    if not values:
        return None
    top = _rows(message.top_logprobs)
    if top and len(top) == len(values) - 1:  # The first position's empty row was left out.
        top.insert(0, ([], []))
    return Logprobs(values, message.token_ids[:], top)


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
