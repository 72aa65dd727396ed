"""A session's trajectories as the training samples that Miles's client reads.

The reply is one safetensors file. Sample N has the tensors `tokens.N`, `loss_mask.N` and so on,
and the tensor `_samples_meta` holds everything else as JSON. docs/miles.md has the rules.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from pydantic import Field

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.schemas import Body, Count
from tokenway_pipeline.sessions.options import TENSOR_FEATURES
from tokenway_pipeline.sessions.records import Turn
from tokenway_pipeline.sessions.trajectories import Array, Json, Trajectory, read_trajectories
from tokenway_pipeline.sessions.tree import Session

_UNFINISHED = {"length": "truncated", "abort": "aborted"}


class SamplesBody(Body):
    max_seq_len: Annotated[Count, Field(ge=1)] | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)  # what the agent returned


def as_samples(
    session: Session, rows: Sequence[bytes], models: Mapping[str, Model], asked: SamplesBody
) -> bytes:
    """It is slow for the event loop. `models` has those that answered, by name."""
    from safetensors.numpy import save

    trajectories = read_trajectories(_without_retries(session), rows)[::-1]
    trajectories.sort(key=lambda one: -len(one.turns))
    samples: list[Json] = []
    tensors: dict[str, Array] = {}
    for one in trajectories:
        turns, end, status = _cut(one, asked.max_seq_len)
        if not turns:
            continue
        model, start = models[turns[0].setup.model], turns[0].start
        columns = {
            "tokens": one.tokens[:end].astype(np.int64),
            "loss_mask": one.loss_mask[start:end],
            "rollout_log_probs": _logprobs(one)[start:end],
        }
        for name, values in one.tensors.items():
            columns[f"rollout_{name}"] = _by_layer(name, values[: end - 1], model)
        tensors |= {f"{name}.{len(samples)}": values for name, values in columns.items()}
        text = model.tokenizer.decode(one.tokens[start:end].tolist(), skip_special_tokens=False)
        samples.append(
            {
                "response": text,
                "response_length": end - start,
                "status": status,
                "weight_versions": [s.version for s in one.weight_versions if s.start < end],
                "prefix_cache_info": {
                    "cached_tokens": sum(turn.cached_tokens for turn in turns),
                    "total_prompt_tokens": sum(turn.start for turn in turns),
                },
                "metadata": asked.metadata | {"leaf": {"response_id": one.turns[-1].reply_id}},
                "reward": asked.metadata.get("reward"),
                "nulls": [f"rollout_{name}" for name in TENSOR_FEATURES if name not in one.tensors],
            }
        )
    why_empty = "all_truncated" if trajectories else "no_records"
    rest = {
        "samples": samples,
        "session_metadata": msgspec.Raw(session.header.metadata),
        "empty_reason": None if samples else why_empty,
    }
    return save(tensors | {"_samples_meta": np.frombuffer(encode(rest), np.uint8)})


def _without_retries(session: Session) -> Session:
    """Miles trains on no last reply that the agent went back on, so none may own a shared token."""

    def place(turn: Turn) -> object:
        return turn.parent or (turn.asked, turn.setup)

    superseded = session.superseded()
    latest = {place(turn): turn for turn in session.turns if turn.id not in superseded}
    leaves = [leaf for leaf in session.leaves() if latest.get(place(leaf)) is leaf]
    needed = {turn.id for leaf in leaves for turn in session.path(leaf)}
    kept = Session(session.header)
    for turn in session.turns:
        if turn.id in needed:
            kept.add(turn)
    return kept


def _cut(one: Trajectory, most: int | None) -> tuple[Sequence[Turn], int, str]:
    """The sample's turns, length and status. It always ends inside or with a reply."""
    length = 0
    for count, (turn, end) in enumerate(zip(one.turns, one.ends, strict=True)):
        if most is not None and end > most:
            if turn.start >= most:
                return one.turns[:count], length, "completed"
            return one.turns[: count + 1], most, "truncated"
        if status := _UNFINISHED.get(turn.finish_reason):
            return one.turns[: count + 1], end, status
        length = end
    return one.turns, length, "completed"


def _logprobs(one: Trajectory) -> Array:
    """Every sampled token has its own, even one that another sample trains on. The rest have 0."""
    logprobs = np.zeros(len(one.tokens))
    for turn, end in zip(one.turns, one.ends, strict=True):
        logprobs[turn.start : end] = np.frombuffer(turn.logprobs, "<f8", end - turn.start)
    return logprobs


def _by_layer(name: str, rows: Array, model: Model) -> Array:
    """An HTTP worker's rows are flat. SGLang's have experts for every layer, dense ones too."""
    if rows.ndim == 3:
        return rows
    layers = model.layer_count if name == "routed_experts" else None
    if not layers or rows.shape[1] % layers:
        message = (
            f"{name}: Miles needs rows by layer, an HTTP worker's are flat, and the model's "
            "config.json does not say how to divide them; use gRPC workers"
        )
        raise TokenwayError(422, message, param=name, code="unsupported_parameter")
    return rows.reshape(len(rows), layers, rows.shape[1] // layers)
