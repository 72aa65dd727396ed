"""OpenAI's embeddings request, with SGLang's additions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenway_pipeline.protocols.common import Count, ModelFields, Texts, TokenIdBatch, TokenIds
from tokenway_pipeline.protocols.servers import Rules, rewritten, sglang, vllm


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
    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset({"priority", "request_id"})
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset({"user"})
