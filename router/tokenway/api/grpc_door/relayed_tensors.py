"""Gives an HTTP worker's tensors the shapes that its JSON leaves out."""

from array import array
from collections.abc import Iterator
from typing import Any

from tokenway.v1 import inference_pb2 as pb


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
