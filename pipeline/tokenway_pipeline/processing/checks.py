"""Checks a sample's logprobs and tensors against its ids, and joins the tensors' parts."""

import math
from collections.abc import Mapping
from typing import Any

from tokenway_pipeline.base.records import replace
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.ports.engine import Extras, Finish, Logprobs, Rows
from tokenway_pipeline.preparation.prepared import Sample

# The output's name, and what is wrong with it.
Fault = tuple[str, str]
MISSING = "it was asked for, and the worker did not return it"


def check_tokens(sample: Sample, ids: list[int], logprobs: Logprobs | None) -> Fault | None:
    columns, count = logprobs or Logprobs([], []), len(ids)
    if options := sample.logprobs:
        if (scored := min(len(columns.values), len(columns.ids))) != count:
            return _miscount("output_token_logprobs", scored, count)
        if columns.ids != ids:
            return "output_token_logprobs", "their ids are not the output's"
        if options.top and len(columns.top) != count:
            return _miscount("output_top_logprobs", len(columns.top), count)
        if options.token_ids and len(columns.selected) != count:
            return _miscount("output_token_ids_logprobs", len(columns.selected), count)
    if sample.extras and sample.extras.sampling_mask and len(columns.masks) != count:
        return _miscount("output_token_sampling_mask", len(columns.masks), count)
    return None


def stray_id(logprobs: Logprobs, vocab_size: int) -> int | None:
    """One of the likeliest tokens that is outside the vocabulary."""
    for _, ids in logprobs.top:
        if ids and (largest := max(ids)) >= vocab_size:
            return largest
    return None


def _miscount(output: str, entries: int, tokens: int) -> Fault:
    return output, f"{entries} entries came with {tokens} tokens"


def settle_rows(
    sample: Sample, completion_tokens: int, earlier: Mapping[str, Rows], legs: Mapping[Role, Finish]
) -> tuple[dict[str, Rows], Mapping[str, Any] | None, list[Fault]]:
    """The tensors, the store's reference, and the faults. `earlier` is from earlier attempts."""
    extras, prompt_length = sample.extras, len(sample.prompt_ids)
    assert extras is not None
    # The last token was never fed back to the model, so it has no row.
    end = prompt_length + completion_tokens - 1
    tensors: dict[str, Rows] = {}
    faults: list[Fault] = []
    ref = legs[Role.REGULAR].store_ref if Role.REGULAR in legs else None
    for name, start in _asked(extras).items():
        if extras.via_store and name != "hidden_states":
            count = _stored_row_count(ref, name)
        elif rows := _join(_parts(name, earlier, legs), end):
            # The engine keeps no hidden states for a prefix that it had cached.
            start = min(rows.start, prompt_length - 1) if start is None else start
            count = rows.shape[0] if rows.start == start or not rows.shape[0] else -1
            tensors[name] = rows
        else:
            count = None
        if count is None:
            faults.append((name, MISSING))
        elif count != (expected := max(0, end - (start or 0))):
            faults.append((name, f"it does not hold the {expected} rows from position {start} on"))
    return tensors, ref, faults


def after_rows(extras: Extras, held: Mapping[str, Rows]) -> Extras:
    """For a continuation, which need not fetch the expert rows that are held."""
    if (rows := held.get("routed_experts")) is None or not rows.shape[0]:
        return extras
    return replace(extras, routed_experts_start=rows.start + rows.shape[0])


def _parts(name: str, earlier: Mapping[str, Rows], legs: Mapping[Role, Finish]) -> list[Rows]:
    """In the order in which they were made. Without prefill's, decode's cannot be trusted."""
    parts = [earlier[name]] if name in earlier else []
    for role in (Role.REGULAR,) if Role.REGULAR in legs else (Role.PREFILL, Role.DECODE):
        if (rows := role in legs and legs[role].rows) and name in rows:
            parts.append(rows[name])
        else:
            break
    return parts


def _asked(extras: Extras) -> dict[str, int | None]:
    """The position at which each output starts, where that is fixed."""
    asked: dict[str, int | None] = {}
    if extras.routed_experts_start is not None:
        asked["routed_experts"] = extras.routed_experts_start
    if extras.indexer_topk:
        asked["indexer_topk"] = 0
    if extras.hidden_states:
        asked["hidden_states"] = None
    return asked


def _join(parts: list[Rows], end: int) -> Rows | None:
    """Where two overlap the earlier wins: a decode worker's rows for the prompt are garbage."""
    if not parts:
        return None
    parts = [part for part in parts if part.data] or parts
    start, row_shape = parts[0].start, list(parts[0].shape[1:])
    row_bytes = 4 * math.prod(row_shape)
    pieces, position = [], start
    for part in parts:
        if part.end is not None and parts[0].shape and row_bytes:
            count = len(part.data) // row_bytes
            part = Rows(part.end - count, [count, *row_shape], part.data)
        # Over HTTP a row has no shape of its own, only a length.
        is_sound = part.shape and len(part.data) == row_bytes * part.shape[0]
        if not is_sound or part.start > position:
            break
        stop = max(position, min(end, part.start + part.shape[0]))
        offsets = ((position - part.start) * row_bytes, (stop - part.start) * row_bytes)
        pieces.append(memoryview(part.data)[slice(*offsets)])
        position = stop
    is_whole = len(pieces) == 1 and len(pieces[0]) == len(parts[0].data)  # and so needs no copy
    data = parts[0].data if is_whole else b"".join(pieces)
    return Rows(start, [position - start, *row_shape], data)


def _stored_row_count(ref: Mapping[str, Any] | None, name: str) -> int | None:
    match ref:
        case {"fields": dict(stored)}:
            match stored.get(name):
                case {"shape": [int(count), *_]}:
                    return count
    return None
