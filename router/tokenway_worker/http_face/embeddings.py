"""`/v1/embeddings`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenway_worker.embedding import embedding_of
from tokenway_worker.http_face.bodies import GenerateBody, SamplingParams
from tokenway_worker.http_face.completions import Prompts, prompt_field
from tokenway_worker.http_face.samples import Sample, Step


class EmbeddingRequest(Struct):
    input: Prompts
    model: str = "default"
    rid: str | list[str] | None = None
    lora_path: str | list[str | None] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"

    def to_generate(self) -> GenerateBody:
        return GenerateBody(
            **prompt_field("input", self.input),
            rid=self.rid,
            lora_path=self.lora_path,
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
        vector = embedding_of(sample.extras, self.dimensions)
        return vector.tobytes() if self.encoding_format == "base64" else vector.tolist()
