"""A sample's `meta_info`. Its logprobs and sampling masks are nested, flat, or flat in base64."""

import time
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tokenway_worker.api.http.samples import Sample, Step, token_text
from tokenway_worker.core.job import LogprobsWanted
from tokenway_worker.core.outputs import Finish, Row, Rows, Tokens


def summary(sample: Sample, finish: Finish | None) -> dict[str, Any]:
    generation, sent = sample.generation, sample.tokens_sent
    meta: dict[str, Any] = {
        "id": sample.job.id,
        "finish_reason": _finish_reason(finish, sent) if finish else None,
        "weight_version": generation.weight_version,
        "completion_tokens": sent,
    }
    # SGLang knows no more than that about a request which was aborted in the queue.
    if prefilled := generation.prefilled:
        meta |= {
            "prompt_tokens": len(sample.job.prompt),
            "cached_tokens": prefilled.cached_tokens,
            "reasoning_tokens": 0,
            "num_retractions": 0,
            "dp_rank": generation.rank,
        }
    if sample.job.logprobs:
        meta["output_token_logprobs_length"] = min(sent, len(generation.output.logprobs))
    if _has_masks(sample):
        meta["output_token_sampling_mask_length"] = sent
    if finish:
        meta["weight_versions"] = generation.weight_versions()
        meta["e2e_latency"] = time.monotonic() - sample.start_time
        meta |= row_fields(sample)
        if (states := hidden_states(sample)) is not None:
            meta["hidden_states"] = states
    return meta


def prompt_columns(sample: Sample) -> dict[str, Any]:
    return input_fields(sample, sample.job.logprobs) if sample.job.logprobs else {}


def output_columns(step: Step) -> dict[str, Any]:
    sample, wanted = step.sample, step.sample.job.logprobs
    columns = output_fields(sample, wanted, step.tokens) if wanted else {}
    return columns | mask_fields(sample, step.tokens.masks) if _has_masks(sample) else columns


def whole_meta_info(step: Step) -> dict[str, Any]:
    return summary(step.sample, step.finish) | prompt_columns(step.sample) | output_columns(step)


def row_fields(sample: Sample) -> dict[str, Any]:
    """The expert and indexer rows, or the reference to them. msgspec writes bytes as base64."""
    rows, fields = sample.extras.rows, dict[str, Any]()
    if sample.generation.prefilled is None:  # It was aborted in the queue.
        return fields
    if experts := rows.get("routed_experts"):
        fields["routed_experts"] = _int_rows(sample, experts)
    if indexer := rows.get("indexer_topk"):
        fields["indexer_topk"] = _int_rows(sample, indexer)
        fields["indexer_topk_num_layers"] = indexer.values.shape[1]
    if sample.extras.store_ref:
        fields["output_store_ref"] = sample.extras.store_ref
    return fields


def hidden_states(sample: Sample) -> list[Any] | None:
    """The last row, or else the prompt's rows as one entry, and then an entry for each row."""
    if not (rows := sample.extras.rows.get("hidden_states")):
        return None
    values: list[Any] = rows.values.tolist()
    if sample.spec.own(sample.spec.body.return_hidden_states) == "last":
        return values[-1] if values else None
    in_prompt = len(sample.job.prompt) - rows.start
    return [values[:in_prompt], *values[in_prompt:]] if values and in_prompt else values


def _int_rows(sample: Sample, rows: Rows) -> memoryview:
    # SGLang leaves out the last token's row, even if that token is the prompt's.
    count = len(sample.job.prompt) + sample.tokens_sent - 1 - rows.start
    return rows.values[: max(count, 0)].reshape(-1).view("u1").data


def _has_masks(sample: Sample) -> bool:
    """False also where a fault has dropped them."""
    output = sample.generation.output
    return bool(sample.job.extras.sampling_mask) and len(output.masks) == len(output.ids)


def _finish_reason(finish: Finish, length: int) -> dict[str, Any]:
    match finish.reason:
        case "stop":
            return {"type": "stop", "matched": finish.matched_text or finish.matched_id}
        case "length":
            return {"type": "length", "length": length}
        case "abort":
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}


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
        is_flat = sample.spec.body.return_flat_raw_top_logprobs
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
        is_flat = sample.spec.body.return_flat_raw_output_top_logprobs
        fields |= _top_fields(sample, "output", tokens.top, wanted.top_count, is_flat)
    if wanted.selected_ids:
        # A request that only scores its prompt has a row, and no token.
        output = sample.generation.output
        rows = tokens.selected if output.ids else output.selected
        fields["output_token_ids_logprobs"] = _nested(sample, rows)
    return fields


def mask_fields(sample: Sample, masks: list[Row]) -> dict[str, Any]:
    body = sample.spec.body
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
    if sample.spec.body.return_text_in_logprobs and sample.tokenizer:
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
    full, b64 = [row for row in rows if row], sample.spec.body.return_flat_raw_top_logprobs_b64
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
