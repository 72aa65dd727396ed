"""Reads a session's tree as trajectories, one for each leaf, and writes them for a trainer."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.ports.engine import Rows
from tokenway_pipeline.sessions.records import Root, Span, Tensor, Turn, TurnRows, unpack
from tokenway_pipeline.sessions.tree import Session, tokens_of

Json = dict[str, Any]
Array = NDArray[Any]

_NARROW_TYPES = ("|u1", "<i2")


class Trajectory(Record):
    turns: Sequence[Turn]
    ends: Sequence[int]  # of each turn's output: one short, where a bridge replaced its stop token
    tokens: Array
    loss_mask: Array
    logprobs: Array  # NaN where the mask is 0
    weight_versions: Sequence[Span]
    tensors: Mapping[str, Array]  # with a row for each token but the last
    superseded: bool

    @property
    def root(self) -> Root:
        root = self.turns[0].root
        assert root is not None
        return root


def read_trajectories(session: Session, rows: Sequence[bytes] | None = None) -> list[Trajectory]:
    """In the order in which they ended. `rows` is from `Sessions.read_rows`; None leaves them out.

    It is slow for the event loop. Give it a `Session` that does not grow meanwhile.
    """
    leaves, superseded = session.leaves(), session.superseded()
    stored: list[TurnRows] = [unpack(record, TurnRows) for record in rows or ()]
    tensors = {one.turn: one.tensors for one in stored}
    names = () if rows is None else session.header.tensors
    trained: dict[str, int] = {}  # by turn: where the tokens end that have mask 1 somewhere
    made = {}
    # A shared token goes to the first trajectory that a trainer will not throw away.
    for leaf in sorted(leaves, key=lambda leaf: leaf.id in superseded):
        path = session.path(leaf)
        ends = [*(turn.kept for turn in path[1:]), leaf.end]
        mask, logprobs = np.zeros(leaf.end, np.uint8), np.full(leaf.end, np.nan)
        for turn, end in zip(path, ends, strict=True):
            start = trained.get(turn.id, turn.start)
            trained[turn.id] = max(start, end)
            mask[start:end] = 1
            values = np.frombuffer(turn.logprobs, "<f8")
            logprobs[start:end] = values[start - turn.start : end - turn.start]
        made[leaf.id] = Trajectory(
            turns=path,
            ends=ends,
            tokens=np.asarray(tokens_of(path), np.int32),
            loss_mask=mask,
            logprobs=logprobs,
            weight_versions=_spans(path, ends),
            tensors={name: _join_rows(name, path, tensors) for name in names},
            superseded=leaf.id in superseded,
        )
    return [made[leaf.id] for leaf in leaves]


def _spans(path: Sequence[Turn], ends: Sequence[int]) -> list[Span]:
    return [
        Span(span.version, turn.start + span.start, min(end, turn.start + span.end))
        for turn, end in zip(path, ends, strict=True)
        for span in turn.versions
        if turn.start + span.start < end
    ]


def narrow(rows: Rows, first: int) -> Tensor:
    """The rows from position `first` on. An expert's number seldom needs the engine's 4 bytes."""
    values = np.frombuffer(rows.data, "<i4").reshape(rows.shape)[first - rows.start :]
    low, high = values.min(initial=0), values.max(initial=0)
    fits = (t for t in _NARROW_TYPES if np.iinfo(t).min <= low and high <= np.iinfo(t).max)
    dtype = next(fits, "<i4")
    return Tensor(dtype, values.shape, values.astype(dtype).tobytes())


def _join_rows(
    name: str, path: Sequence[Turn], tensors: Mapping[str, Mapping[str, Tensor]]
) -> Array:
    parts = [tensors[turn.id][name] for turn in path]
    # An HTTP worker gives a row only a length, so the most detailed shape is taken.
    shape = max((part.shape[1:] for part in parts), key=len)
    try:
        rows = [np.frombuffer(p.data, p.dtype).reshape(p.shape[0], *shape) for p in parts]
    except ValueError:
        message = f"{name}: the workers of this session's turns gave rows of different sizes"
        raise TokenwayError(502, message, param=name, code="output_mismatch") from None
    return np.concatenate(rows, dtype=np.int32)


def as_json(session: Session, trajectories: Sequence[Trajectory]) -> bytes:
    written = []
    for one in trajectories:
        fields = {name: column.tolist() for name, column in _columns(one).items()}
        for name, rows in one.tensors.items():
            fields |= {name: rows.data.cast("B") if rows.size else b"", f"{name}_shape": rows.shape}
        written.append(fields | _describe(one))
    return encode(_envelope(session, written))  # It writes NaN as null, and bytes as base64.


def as_safetensors(session: Session, trajectories: Sequence[Trajectory]) -> bytes:
    from safetensors.numpy import save

    tensors = {
        f"{index}.{name}": values
        for index, one in enumerate(trajectories)
        for name, values in {**_columns(one), **one.tensors}.items()
    }
    rest = encode(_envelope(session, list(map(_describe, trajectories))))
    return save(tensors | {"json": np.frombuffer(rest, np.uint8)})


def summarize(session: Session) -> Json:
    header = session.header
    return {
        "session_id": header.id,
        "created_at": header.created,
        "expires_at": header.expires,
        "model": header.model,
        "sampling_params": msgspec.Raw(header.sampling_params),
        "return_routed_experts": "routed_experts" in header.tensors,
        "return_indexer_topk": "indexer_topk" in header.tensors,
        "keep_reasoning": header.keep_reasoning,
        "max_seq_len": header.max_seq_len,
        "tenant": session.tenant,
        "metadata": msgspec.Raw(header.metadata),
        "trajectories": len(session.leaves()),
        "turns": [
            {"parent": turn.parent, **_turn(turn, turn.end), "root": turn.root}
            for turn in session.turns
        ],
    }


def _envelope(session: Session, trajectories: list[Json]) -> Json:
    header = session.header
    metadata = msgspec.Raw(header.metadata)
    return {"session_id": header.id, "metadata": metadata, "trajectories": trajectories}


def _columns(one: Trajectory) -> dict[str, Array]:
    return {"tokens": one.tokens, "loss_mask": one.loss_mask, "logprobs": one.logprobs}


def _describe(one: Trajectory) -> Json:
    setup = one.turns[0].setup
    return {
        "weight_versions": one.weight_versions,
        "turns": list(map(_turn, one.turns, one.ends)),
        "superseded": one.superseded,
        "root": one.root,
        "model": setup.model,
        "lora": setup.lora,
    }


def _turn(turn: Turn, end: int) -> Json:
    return {
        "id": turn.id,
        "reply_id": turn.reply_id,
        "start": turn.start,
        "end": end,
        "finish_reason": turn.finish_reason,
    }
