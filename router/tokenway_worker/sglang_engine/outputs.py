"""Reads SGLang's output. Each one holds everything so far, in the shape of a /generate reply."""

from base64 import b64decode
from typing import Any

import numpy as np
from grpc import StatusCode

from tokenway_worker.errors import RequestError
from tokenway_worker.job import Job, RowKind
from tokenway_worker.outputs import Extras, Finish, Row, Rows, Tokens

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
