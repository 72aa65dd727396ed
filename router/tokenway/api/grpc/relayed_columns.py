"""Reads the text, ids, logprobs and tensors of one sample in an HTTP worker's JSON."""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from tokenway.api.grpc.writers import add_rows
from tokenway.v1 import inference_pb2 as pb

Json = dict[str, Any]


class GenerateColumns:
    """Takes what it reads out of the JSON. An event may repeat all before it, or only add to it."""

    def __init__(self) -> None:
        self._seen: dict[str, int] = {}
        self._repeats = True

    def read(self, body: Json, meta: Json, choice: pb.Choice) -> None:
        ids = body.get("output_ids")
        self._repeats = ids is None or len(ids) >= (meta.get("completion_tokens") or 0)
        choice.text = self._new(body, "text") or ""
        choice.output_ids.extend(self._new(body, "output_ids"))
        choice.prompt_token_ids.extend(self._new(body, "prompt_token_ids", repeats=True))
        self._read_logprobs(meta, "input", choice.input_logprobs)
        self._read_logprobs(meta, "output", choice.output_logprobs)
        self.read_masks(meta, choice)

    def read_masks(self, meta: Json, choice: pb.Choice) -> None:
        masks = self._new(meta, "output_token_sampling_mask")
        logprobs = self._new(meta, "output_token_sampling_logprobs")
        rows = (_numbers(row if isinstance(row, list) else [row]) for row in logprobs)
        add_rows(choice.sampling_masks, list(zip(rows, masks, strict=False)))

    def _read_logprobs(self, meta: Json, side: str, logprobs: pb.Logprobs) -> None:
        is_prompt = side == "input"
        if entries := self._new(meta, f"{side}_token_logprobs", repeats=is_prompt):
            _add_triples(logprobs, entries)
            if is_prompt and entries[0][0] is None:
                logprobs.values[0] = math.nan
        for name, candidates in (("top", logprobs.top), ("token_ids", logprobs.selected)):
            if rows := self._new(meta, f"{side}_{name}_logprobs", repeats=is_prompt):
                candidates.counts.extend([len(row or ()) for row in rows])
                _add_triples(candidates, [entry for row in rows for entry in row or ()])

    def _new(self, parent: Json, key: str, *, repeats: bool = False) -> Any:
        column, seen = parent.pop(key, None) or (), self._seen.get(key, 0)
        new = column[seen:] if repeats or self._repeats else column
        self._seen[key] = seen + len(new)
        return new


def read_chat(body: Json, choice: pb.Choice) -> None:
    """Takes what it reads out of the JSON, and moves the message's other fields up."""
    is_whole = "message" in body
    body |= _first(body, "message", "delta") or {}
    body.pop("role", None)
    choice.text = body.pop("content", None) or ""
    choice.reasoning_content = _first(body, "reasoning_content", "reasoning") or ""
    for position, call in enumerate(body.pop("tool_calls", None) or ()):
        function, index = call.get("function") or {}, call.get("index")
        choice.tool_calls.add(
            # In a whole reply, some engines give the index of the tool in the request.
            index=position if is_whole or index is None else index,
            id=call.get("id"),
            name=function.get("name"),
            arguments=function.get("arguments"),
        )
    choice.output_ids.extend(_first(body, "response_token_ids", "token_ids") or ())
    choice.prompt_token_ids.extend(body.pop("prompt_token_ids", None) or ())
    if entries := (body.pop("logprobs", None) or {}).get("content"):
        logprobs, rows = choice.output_logprobs, [e.get("top_logprobs") or () for e in entries]
        _add_entries(logprobs, entries)
        if any(rows):
            logprobs.top.counts.extend(map(len, rows))
            _add_entries(logprobs.top, [entry for row in rows for entry in row])


def _first(parent: Json, *names: str) -> Any:
    """Engines differ in what they call it."""
    return next(filter(None, [parent.pop(name, None) for name in names]), None)


def _add_triples(columns: pb.Logprobs | pb.Candidates, entries: Sequence[Any]) -> None:
    columns.values.extend(_numbers([entry[0] for entry in entries]))
    columns.token_ids.extend([entry[1] for entry in entries])
    if entries and len(entries[0]) > 2 and entries[0][2] is not None:
        columns.tokens.extend([entry[2].encode() for entry in entries])


def _add_entries(columns: pb.Logprobs | pb.Candidates, entries: Sequence[Json]) -> None:
    columns.values.extend(_numbers([entry["logprob"] for entry in entries]))
    columns.tokens.extend([bytes(e.get("bytes") or e["token"].encode()) for e in entries])


def _numbers(logprobs: Sequence[float | None]) -> list[float]:
    """JSON has no infinity."""
    return [-math.inf if logprob is None else logprob for logprob in logprobs]


def fill_hidden_states(tensor: pb.Tensor, states: list[Any]) -> None:
    if vectors := list(_vectors(states)):
        data = b"".join(array("f", vector).tobytes() for vector in vectors)
        fill(tensor, "float32", data, [len(vectors)])


def _vectors(states: list[Any]) -> Iterator[list[float]]:
    """SGLang gives one vector, or a block of them for the prompt and then one for each step."""
    if states and isinstance(states[0], list):
        for inner in states:
            yield from _vectors(inner)
    elif states:
        yield states


def fill(tensor: pb.Tensor, dtype: str, data: bytes, outer: list[int | None]) -> None:
    """The shape has those outer sizes that are known and fit, and then all that is left."""
    tensor.dtype, tensor.data, left = dtype, data, len(data) // 4
    for size in outer:
        if size is None or (left % size if size else left):
            break
        tensor.shape.append(size)
        left //= size or 1
    tensor.shape.append(left)
