"""A sample's `meta_info`."""

import time
from typing import Any

from tokenway_worker.http_face.logprobs import input_fields, mask_fields, output_fields
from tokenway_worker.http_face.samples import Sample, Step
from tokenway_worker.outputs import Finish, Rows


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
        meta["weight_versions"] = [{"version": generation.weight_version, "start": 0, "end": sent}]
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
    if sample.order.own(sample.order.body.return_hidden_states) == "last":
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
