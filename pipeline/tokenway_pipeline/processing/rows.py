"""Joins the legs' tensors, trims what ran past the stop, and checks the number of rows."""

import math
from array import array
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw

from tokenway_pipeline.engine import Extras, Finish, Rows
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.checks import MISSING, Fault


def settle_rows(
    sample: Sample, completion_tokens: int, legs: Sequence[Finish]
) -> tuple[dict[str, Rows], Mapping[str, Any] | None, list[Fault]]:
    """The tensors, the store's reference, and the faults. Prefill's finish comes first."""
    extras, prompt_length = sample.extras, len(sample.prompt_ids)
    assert extras is not None
    # The last token was never fed back to the model, so it has no row.
    end = prompt_length + completion_tokens - 1
    tensors: dict[str, Rows] = {}
    faults: list[Fault] = []
    ref = legs[-1].store_ref if legs else None
    for name, start in _asked(extras).items():
        if extras.via_store and name != "hidden_states":
            count = _stored_row_count(ref, name)
        elif rows := _join([leg.rows[name] for leg in legs if leg.rows and name in leg.rows], end):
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


def as_meta_info(
    sample: Sample, tensors: Mapping[str, Rows], store_ref: Mapping[str, Any] | None
) -> dict[str, Any]:
    assert sample.extras is not None
    fields: dict[str, Any] = {} if store_ref is None else {"output_store_ref": store_ref}
    for name, rows in tensors.items():
        fields |= _write(name, rows, sample.extras, len(sample.prompt_ids))
    return fields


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
    start, row_shape = parts[0].start, list(parts[0].shape[1:])
    row_bytes = 4 * math.prod(row_shape)
    pieces, position = [], start
    for part in parts:
        is_sound = list(part.shape[1:]) == row_shape and len(part.data) == 4 * math.prod(part.shape)
        if not part.shape or not is_sound or part.start > position:
            break
        stop = max(position, min(end, part.start + part.shape[0]))
        offsets = ((position - part.start) * row_bytes, (stop - part.start) * row_bytes)
        pieces.append(memoryview(part.data)[slice(*offsets)])
        position = stop
    return Rows(start, [position - start, *row_shape], b"".join(pieces))


def _write(name: str, rows: Rows, extras: Extras, prompt_length: int) -> dict[str, Any]:
    if name == "hidden_states":
        return {name: _hidden_states(rows, extras, prompt_length)}
    fields: dict[str, Any] = {name: Raw(b'"%b"' % b64encode(rows.data))}
    if name == "indexer_topk" and len(rows.shape) > 1:
        fields["indexer_topk_num_layers"] = rows.shape[1]
    return fields


def _hidden_states(rows: Rows, extras: Extras, prompt_length: int) -> list[Any]:
    """As SGLang has them: the prompt's rows in one block, then a row for each later step."""
    numbers, width = array("f", rows.data), math.prod(rows.shape[1:])
    if extras.hidden_states == "last":
        return numbers[-width:].tolist()
    vectors = [numbers[row * width : (row + 1) * width].tolist() for row in range(rows.shape[0])]
    in_prompt = max(0, prompt_length - rows.start)
    return [vectors[:in_prompt], *vectors[in_prompt:]]


def _stored_row_count(ref: Mapping[str, Any] | None, name: str) -> int | None:
    match ref:
        case {"fields": dict(stored)}:
            match stored.get(name):
                case {"shape": [int(count), *_]}:
                    return count
    return None
