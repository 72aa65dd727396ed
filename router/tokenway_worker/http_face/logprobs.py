"""Logprobs and sampling masks in `meta_info`: nested, flat, or flat in base64."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tokenway_worker.http_face.samples import Sample
from tokenway_worker.http_face.text import token_text
from tokenway_worker.job import LogprobsWanted
from tokenway_worker.outputs import Row, Tokens

Entry = tuple[float | None, int, str | None]


def scored_prompt(sample: Sample) -> tuple[list[int], list[float | None], list[Row | None]]:
    """Ids, logprobs and top rows. The token at the start position leads, without a value."""
    prefilled, wanted = sample.generation.prefilled, sample.job.logprobs
    if not (wanted and prefilled and (scored := prefilled.scored_prompt)):
        return [], [], []
    return sample.job.prompt[wanted.prompt_start :], [None, *scored.logprobs], [None, *scored.top]


def input_fields(sample: Sample, wanted: LogprobsWanted) -> dict[str, Any]:
    ids, values, top = scored_prompt(sample)
    fields: dict[str, Any] = {"input_token_logprobs": _entries(sample, values, ids)}
    if wanted.top_count:
        is_flat = sample.order.body.return_flat_raw_top_logprobs
        fields |= _top_fields(sample, "input", top, wanted.top_count, is_flat)
    if wanted.selected_ids:
        prefilled = sample.generation.prefilled
        scored = prefilled.scored_prompt if prefilled else None
        rows = [None, *scored.selected] if scored else []
        fields["input_token_ids_logprobs"] = _nested(sample, rows)
    return fields


def output_fields(sample: Sample, wanted: LogprobsWanted, tokens: Tokens) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "output_token_logprobs": _entries(sample, tokens.logprobs, tokens.ids)
    }
    if wanted.top_count:
        is_flat = sample.order.body.return_flat_raw_output_top_logprobs
        fields |= _top_fields(sample, "output", tokens.top, wanted.top_count, is_flat)
    if wanted.selected_ids:
        # A request that only scores its prompt has a row, and no token.
        output = sample.generation.output
        rows = tokens.selected if output.ids else output.selected
        fields["output_token_ids_logprobs"] = _nested(sample, rows)
    return fields


def mask_fields(sample: Sample, masks: list[Row]) -> dict[str, Any]:
    body = sample.order.body
    ids, values = [mask.ids for mask in masks], [mask.values for mask in masks]
    if not body.return_flat_raw_sampling_mask:
        is_support = sample.job.extras.sampling_mask == "support"
        return {
            "output_token_sampling_mask": ids,
            "output_token_sampling_logprobs": values if is_support else [v[0] for v in values],
        }
    b64 = body.return_flat_raw_sampling_mask_b64
    return (
        _flat("output_token_sampling_mask_flat", ids, "int32", b64)
        | _flat("output_token_sampling_mask_row_lengths", [list(map(len, ids))], "int32", b64)
        | _flat("output_token_sampling_logprobs_flat", values, "float32", b64)
    )


def _entries(sample: Sample, values: Sequence[float | None], ids: list[int]) -> list[Entry]:
    if sample.order.body.return_text_in_logprobs and sample.tokenizer:
        texts = [token_text(sample.tokenizer, token) for token in ids]
        return list(zip(values, ids, texts, strict=False))
    return list(zip(values, ids, repeat(None), strict=False))


def _nested(sample: Sample, rows: Sequence[Row | None]) -> list[list[Entry] | None]:
    return [_entries(sample, row.values, row.ids) if row else None for row in rows]


def _top_fields(
    sample: Sample, side: str, rows: Sequence[Row | None], count: int, is_flat: bool
) -> dict[str, Any]:
    name = f"{side}_top_logprobs"
    if not is_flat:
        return {name: _nested(sample, rows)}
    full, b64 = [row for row in rows if row], sample.order.body.return_flat_raw_top_logprobs_b64
    return (
        _flat(f"{name}_val_flat", [row.values for row in full], "float32", b64)
        | _flat(f"{name}_idx_flat", [row.ids for row in full], "int32", b64)
        | {f"{name}_shape": (len(full), count), f"{name}_null_prefix": len(rows) - len(full)}
    )


def _flat(name: str, rows: Sequence[Sequence[float]], dtype: str, b64: bool) -> dict[str, Any]:
    numbers = [number for row in rows for number in row]
    if not b64:
        return {name: numbers}
    # msgspec writes bytes as base64.
    return {f"{name}_b64": np.array(numbers, dtype).tobytes(), f"{name}_b64_dtype": dtype}
