"""Keeps a reply's base64 tensors apart from its JSON, so that the JSON is small to parse."""

import re
from binascii import a2b_base64
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from msgspec import Raw
from pybase64 import b64encode

from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.lazy_bytes import PIECE_BYTES, cut, in_multiples

TENSOR_KEYS = ("routed_experts", "indexer_topk")
_OPENING = re.compile(rb'"(?:routed_experts|indexer_topk)"\s*:\s*"')


@dataclass(slots=True)
class Tensor:
    """Base64 text in pieces of any length."""

    pieces: list[bytes] = field(default_factory=list)

    @property
    def size(self) -> int:
        """In bytes, once decoded."""
        padding = b"".join(piece[-2:] for piece in self.pieces[-3:])[-2:].count(b"=")
        return sum(map(len, self.pieces)) // 4 * 3 - padding

    def decoded(self, skip: int = 0) -> Iterator[bytes]:
        for aligned in in_multiples(self.pieces, 4):
            data = a2b_base64(aligned)
            yield data[skip:]
            skip = max(0, skip - len(data))


# The tensors that make up one value, each with the number of its leading bytes to leave out.
Parts = Sequence[tuple[Tensor, int]]


class TensorShelf:
    """Takes tensors out of JSON text, leaving a label in the place of each, and puts them back."""

    def __init__(self) -> None:
        self._prefix = new_id()
        self._numbers = count()  # The replies of a pair can be read on two threads at once.
        self.parts: dict[str, Parts] = {}

    def lift(self, pieces: Iterable[bytes]) -> bytes:
        skeleton, tensor = [], None
        for piece in pieces:
            at = 0
            while at < len(piece):
                if tensor is None:
                    opening = _OPENING.search(piece, at)
                    end = opening.end() if opening else len(piece)
                    skeleton.append(piece[at:end])
                    if opening:
                        tensor = Tensor()
                        skeleton.append(self.label([(tensor, 0)]).encode())
                else:
                    quote = piece.find(b'"', at)
                    end = len(piece) if quote < 0 else quote
                    # Some JSON writers escape the slash.
                    tensor.pieces.append(piece[at:end].replace(b"\\", b""))
                    if quote >= 0 and sum(map(len, tensor.pieces)) % 4:
                        raise WorkerError(502, "a tensor in the worker's reply is not base64")
                    tensor = tensor if quote < 0 else None
                at = end
        return b"".join(skeleton)

    def label(self, parts: Parts) -> str:
        label = f"{self._prefix}{next(self._numbers):08}"
        self.parts[label] = parts
        return label

    def keep(self, value: Raw) -> Raw:
        """Gives a label for any JSON, which then need not be copied into each event."""
        pieces = cut(memoryview(value), len(value))
        whole = Tensor([piece.replace(b"\n", b" ") for piece in pieces])
        return Raw(self.label([(whole, 0)]).encode())

    def is_long(self, skeleton: bytes) -> bool:
        """Whether much will be put back into it."""
        rest = skeleton.split(self._prefix.encode())[1:]
        return sum(self.size(self._prefix + text[:8].decode()) or 0 for text in rest) > PIECE_BYTES

    def size(self, label: object) -> int | None:
        parts = self.parts.get(label) if isinstance(label, str) else None
        return None if parts is None else sum(tensor.size - skip for tensor, skip in parts)

    def restore(self, skeleton: bytes) -> Iterator[bytes]:
        first, *rest = skeleton.split(self._prefix.encode())
        yield from cut(first, len(first))
        for text in rest:
            yield from _encoded(self.parts[self._prefix + text[:8].decode()])
            yield from cut(memoryview(text)[8:], len(text) - 8)


def _encoded(parts: Parts) -> Iterator[bytes]:
    if len(parts) == 1 and not parts[0][1]:
        yield from parts[0][0].pieces
        return
    data = (chunk for tensor, skip in parts for chunk in tensor.decoded(skip))
    yield from map(b64encode, in_multiples(data, 3))
