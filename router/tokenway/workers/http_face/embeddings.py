"""`/v1/embeddings`: the prompt's last hidden state, scaled to length 1."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from tokenway.workers.errors import RefusalError
from tokenway.workers.http_face.bodies import GenerateBody, SamplingParams
from tokenway.workers.http_face.completions import Prompts, prompt_field
from tokenway.workers.http_face.samples import Sample, Step


class EmbeddingRequest(Struct):
    input: Prompts
    model: str = "default"
    rid: str | list[str] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"

    def to_generate(self) -> GenerateBody:
        return GenerateBody(
            **prompt_field("input", self.input),
            rid=self.rid,
            return_hidden_states="last",
            sampling_params=SamplingParams(max_new_tokens=0),
        )

    def whole(self, steps: list[Step]) -> Any:
        samples = [step.sample for step in steps]
        data = [
            {"embedding": self._vector(s), "index": s.index, "object": "embedding"} for s in samples
        ]
        tokens = sum(len(sample.job.prompt) for sample in samples)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"data": data, "model": self.model, "object": "list", "usage": usage}

    def _vector(self, sample: Sample) -> Any:
        rows = sample.extras.rows.get("hidden_states")
        if rows is None or not len(rows.values):
            raise RefusalError("input", "the request ended before the model had read it")
        if (self.dimensions or 0) > (size := rows.values.shape[1]):
            raise RefusalError("dimensions", f"the model has {size}")
        vector = rows.values[-1, : self.dimensions]
        vector = vector / (np.linalg.norm(vector) or 1)
        return vector.tobytes() if self.encoding_format == "base64" else vector.tolist()
