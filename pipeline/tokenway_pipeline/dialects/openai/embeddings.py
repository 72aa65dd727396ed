"""OpenAI's embeddings, with SGLang's additions. Each input is a sample that generates nothing."""

import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, cast

from msgspec import Raw
from pydantic import Field

from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import encode, encode_lazily
from tokenway_pipeline.base.lazy_bytes import ReplyBytes
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.dialects.columns import one_for_each
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.dialects.sglang.generate import sample_ids
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats import Piece
from tokenway_pipeline.ports.engine import Finish, Logprobs
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.field_rules import Rules, rewritten, sglang, vllm
from tokenway_pipeline.preparation.generation import (
    Generation,
    Length,
    SampleOptions,
    Task,
    raw_prompts,
)
from tokenway_pipeline.preparation.prepared import Request, Sample
from tokenway_pipeline.preparation.prompts import PromptInput, is_batch
from tokenway_pipeline.preparation.schemas import (
    Count,
    ModelFields,
    SamplingFields,
    Texts,
    TokenIdBatch,
    TokenIds,
)
from tokenway_pipeline.processing.writers import ReplyWriter, SampleWriter
from tokenway_pipeline.relay.rules import LoraSpelling, RelayRules

_NO_OUTPUT = Length(most=0, most_field="", least=0, least_field="", most_is_default=True)
# A model that normalizes in 16-bit floats misses length 1 by up to this much.
_UNIT_TOLERANCE = 0.01
_OPTIONS = SampleOptions(SamplingFields(), _NO_OUTPUT, {})


class EmbeddingRequest(ModelFields):
    # Objects stand for images and videos.
    input: str | TokenIds | Texts | TokenIdBatch | list[dict[str, Any]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Count, Field(ge=1)] | None = None
    rid: str | Texts | None = None
    add_special_tokens: bool = True

    ENGINE_FIELDS: ClassVar[Rules] = {
        **rewritten("rid", "lora_path"),
        **sglang("embed_override_token_id", "embed_overrides"),
        **vllm("truncate_prompt_tokens", "truncation_side", "padding", add_special_tokens=True),
        **vllm("cache_salt", "use_activation", embed_dtype="float32", endianness="native"),
        **vllm("messages", "chat_template", "chat_template_kwargs"),
        **vllm(add_generation_prompt=False, continue_final_message=False),
        **vllm("mm_processor_kwargs", "media_io_kwargs"),
    }
    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset({"request_id"})
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset({"user", "priority"})


class EmbeddingsRelay(RelayRules):
    lora_spelling = LoraSpelling.MODEL_OR_LORA_PATH
    schema = EmbeddingRequest


class EmbeddingsDialect(Dialect[EmbeddingRequest]):
    path = "/v1/embeddings"
    task = Task.EMBED
    relay = EmbeddingsRelay()
    schemas = (EmbeddingRequest,)
    summary = "OpenAI's embeddings"

    def read(self, body: EmbeddingRequest, audit: Audit) -> Generation:
        if isinstance(body.input, list) and body.input and isinstance(body.input[0], dict):
            cause = "a gRPC worker takes text and token ids; objects take an http:// worker"
            raise FieldError("input", cause, code="unsupported_parameter")
        given = cast(PromptInput, body.input)
        prompts = raw_prompts(given, "input", add_special_tokens=body.add_special_tokens)
        ids = sample_ids(body.rid, [1] * len(prompts), is_batch(given))
        reply_id = body.rid if body.rid and isinstance(body.rid, str) else new_id()
        return Generation(reply_id, prompts, [_OPTIONS] * len(prompts), False, None, None, ids)

    def writer(
        self, body: EmbeddingRequest, generation: Generation, model: Model, request: Request
    ) -> ReplyWriter[Any]:
        as_base64 = body.encoding_format == "base64"
        return EmbeddingsReply(EmbeddingForm(body.model or model.name, as_base64, body.dimensions))


class EmbeddingForm(Record):
    model: str
    as_base64: bool
    dimensions: int | None


class VectorWriter(SampleWriter):
    """Its vector comes with the finish. It has no tokens, and is never streamed."""

    def __init__(self, sample: Sample, form: EmbeddingForm) -> None:
        super().__init__(sample)
        self._form = form
        self.vector = Raw()

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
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

    def whole(self) -> dict[str, Any]:
        return {"object": "embedding", "index": self.sample.index, "embedding": self.vector}


class EmbeddingsReply(ReplyWriter[VectorWriter]):
    def __init__(self, form: EmbeddingForm) -> None:
        super().__init__()
        self._form = form

    def sample_writer(self, sample: Sample) -> VectorWriter:
        return VectorWriter(sample, self._form)

    def body(self) -> ReplyBytes:
        choices = self.in_order()
        tokens = sum(len(choice.sample.prompt_ids) for choice in choices)
        reply = {
            "object": "list",
            "data": one_for_each(choices, VectorWriter.whole),
            "model": self._form.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return encode_lazily(reply)


def _shortened(vector: Sequence[float], dimensions: int) -> Sequence[float]:
    """As the engines do it: the first numbers, of length 1 again if the whole vector was."""
    if dimensions > len(vector):
        raise FieldError("dimensions", f"is above the model's {len(vector)}")
    kept = vector[:dimensions]
    if dimensions == len(vector) or abs(math.hypot(*vector) - 1) > _UNIT_TOLERANCE:
        return kept
    length = math.hypot(*kept) or 1
    return [value / length for value in kept]
