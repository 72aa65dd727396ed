"""Reads SGLang's outputs, and writes a job as the arguments of its `GenerateReqInput`."""

from base64 import b64decode
from dataclasses import asdict
from typing import Any

import numpy as np
from grpc import StatusCode

from tokenway_worker.core.job import Job, RowKind
from tokenway_worker.core.outputs import Extras, Finish, Row, Rows, Tokens
from tokenway_worker.errors import RequestError

Meta = dict[str, Any]

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
}


def read_finish(meta: Meta) -> Finish | None:
    """Raises RequestError for an abort that is really a failure."""
    if not (reason := meta["finish_reason"]):
        return None
    if (status := reason.get("status_code") or 0) >= 400:
        raise RequestError(_CODES.get(status, StatusCode.INTERNAL), str(reason.get("message")))
    if isinstance(matched := reason.get("matched"), str):
        return Finish("stop", matched_text=matched)
    return Finish(reason["type"], matched)


def read_tokens(ids: list[int], meta: Meta, start: int) -> Tokens:
    """The tokens from `start` on."""

    def column(name: str) -> list[Any]:
        return list(meta.get(name, ())[start : len(ids)])

    masks = zip(
        column("output_token_sampling_logprobs"), column("output_token_sampling_mask"), strict=True
    )
    return Tokens(
        ids=ids[start:],
        logprobs=[entry[0] for entry in column("output_token_logprobs")],
        top=_rows(column("output_top_logprobs")),
        # A request that only scores its prompt has no token, and still one of these.
        selected=_rows(meta.get("output_token_ids_logprobs", ())[start : len(ids) or 1]),
        masks=[Row(values if isinstance(values, list) else [values], ids) for values, ids in masks],
    )


def read_scored_prompt(meta: Meta) -> Tokens | None:
    if not (entries := meta.get("input_token_logprobs")):
        return None
    # The first entry is the token at the start position, which has no value.
    return Tokens(
        ids=[entry[1] for entry in entries[1:]],
        logprobs=[entry[0] for entry in entries[1:]],
        top=_rows(meta.get("input_top_logprobs", ())[1:]),
    )


def read_extras(meta: Meta, job: Job, row_shapes: dict[RowKind, tuple[int, ...]]) -> Extras:
    """What the engine left out stays out, and the router reports it as missing."""
    rows: dict[RowKind, Rows] = {}
    for kind, start in job.extras.row_starts.items():
        if (given := meta.get(kind)) is None:
            continue
        if kind == "hidden_states":
            first, values = _hidden_states(given, len(job.prompt))
        else:
            first = start if kind == "routed_experts" else 0
            values = np.frombuffer(b64decode(given), "<i4")
        values = values.reshape(-1, *row_shapes[kind])
        rows[kind] = Rows(max(start, first), values[max(0, start - first) :])
    return Extras(rows)


def _hidden_states(steps: list[Any], prompt_length: int) -> Rows:
    """A step that read many tokens gives a block. After the first, that is a rerun of old ones."""
    is_block = [isinstance(step[0], list) for step in steps]
    prompt = steps[0] if steps and is_block[0] else []
    vectors = [step[-1] if block else step for step, block in zip(steps, is_block, strict=True)]
    return Rows(prompt_length - len(prompt), np.array(prompt[:-1] + vectors, "<f4"))


def _rows(positions: list[Any]) -> list[Row]:
    return [Row([e[0] for e in row or ()], [e[1] for e in row or ()]) for row in positions]


def request_fields(job: Job) -> dict[str, Any]:
    starts = job.extras.row_starts
    fields: dict[str, Any] = {
        "rid": job.id,
        "input_ids": job.prompt,
        "image_data": list(job.images) or None,
        "sampling_params": _sampling_params(job),
        "stream": True,
        "require_reasoning": job.require_reasoning,
        "routed_dp_rank": job.dp_rank,
        "return_routed_experts": "routed_experts" in starts,
        "routed_experts_start_len": starts.get("routed_experts", 0),
        "return_indexer_topk": "indexer_topk" in starts,
        "return_hidden_states": "hidden_states" in starts,
        "return_sampling_mask": job.extras.sampling_mask is not None,
        "sampling_logprobs_mode": job.extras.sampling_mask,
        **job.namespace._asdict(),
    }
    if job.priority is not None:
        fields["priority"] = job.priority
    if wanted := job.logprobs:
        fields |= {
            "return_logprob": True,
            "logprob_start_len": -1 if wanted.prompt_start is None else wanted.prompt_start,
            "top_logprobs_num": wanted.top_count,
            "token_ids_logprob": wanted.selected_ids or None,
        }
    if job.bootstrap:
        fields |= {f"bootstrap_{name}": value for name, value in asdict(job.bootstrap).items()}
    return fields


def _sampling_params(job: Job) -> dict[str, Any]:
    sampling, stopping = job.sampling, job.stopping
    params: dict[str, Any] = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
        "sampling_seed": sampling.seed,
        "max_new_tokens": stopping.max_new_tokens,
        "min_new_tokens": stopping.min_new_tokens,
        "stop_token_ids": stopping.stop_token_ids or None,
        "stop": stopping.stop_strings or None,
        "ignore_eos": stopping.ignore_eos,
        # The worker makes the chunks. A request that is aborted while the engine has retracted it
        # ends with only the tokens that the scheduler had sent.
        "stream_interval": 1,
        "custom_params": job.custom_params or None,
    }
    if job.constraint:
        params[job.constraint.kind] = job.constraint.text
    return params
