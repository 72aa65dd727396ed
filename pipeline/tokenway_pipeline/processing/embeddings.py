"""OpenAI's embeddings reply."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from tokenway_pipeline.engine import Finish, Logprobs
from tokenway_pipeline.errors import FieldError, TokenwayError
from tokenway_pipeline.preparation.prepared import EmbeddingForm, Sample
from tokenway_pipeline.processing.choice import Choice, Shape, encode

# A model that normalizes in 16-bit floats misses length 1 by up to this much.
_UNIT_TOLERANCE = 0.01


class EmbeddingChoice(Choice):
    """Its vector comes with the finish. It has no tokens, and is never streamed."""

    def __init__(self, sample: Sample, form: EmbeddingForm) -> None:
        super().__init__(sample)
        self._form = form
        self.vector = Raw()

    def add(self, text: str, ids: list[int], logprobs: Logprobs | None) -> None:
        return

    def events(self) -> bytes:
        return b""

    def close(self, finish: Finish) -> None:
        if finish.embedding is None:
            # Not a status that clients retry by themselves: someone wanted this request stopped.
            raise TokenwayError(400, "the request was aborted", code="aborted")
        super().close(Finish(finish.reason))
        vector = finish.embedding
        if self._form.dimensions is not None:
            vector = _shortened(vector, self._form.dimensions)
        packed = struct.pack(f"<{len(vector)}f", *vector) if self._form.as_base64 else None
        # Encoded one by one, so that a large batch never holds up other clients' tokens.
        self.vector = Raw(encode(packed or vector))


class EmbeddingShape(Shape[EmbeddingChoice]):
    def __init__(self, form: EmbeddingForm) -> None:
        super().__init__()
        self._form = form

    def make_choice(self, sample: Sample) -> EmbeddingChoice:
        return EmbeddingChoice(sample, self._form)

    def whole(self) -> Any:
        choices = self.in_order()
        tokens = sum(len(choice.sample.prompt_ids) for choice in choices)
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": choice.vector}
                for index, choice in enumerate(choices)
            ],
            "model": self._form.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def _shortened(vector: Sequence[float], dimensions: int) -> Sequence[float]:
    """As the engines do it: the first numbers, of length 1 again if the whole vector was."""
    if dimensions > len(vector):
        raise FieldError("dimensions", f"is above the model's {len(vector)}")
    kept = vector[:dimensions]
    if dimensions == len(vector) or abs(math.hypot(*vector) - 1) > _UNIT_TOLERANCE:
        return kept
    length = math.hypot(*kept) or 1
    return [value / length for value in kept]
