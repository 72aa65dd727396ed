"""OpenAI's embeddings request, with SGLang's additions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenway_pipeline.protocols.common import Count, ModelFields, Texts, TokenIdBatch, TokenIds


class EmbeddingRequest(ModelFields):
    # Objects stand for images and videos.
    input: str | TokenIds | Texts | TokenIdBatch | list[dict[str, Any]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Count, Field(ge=1)] | None = None
    rid: str | Texts | None = None

    ENGINE_FIELDS: ClassVar[Mapping[str, Any]] = {
        "embed_override_token_id": None,
        "embed_overrides": None,
        "truncate_prompt_tokens": None,
        "add_special_tokens": True,
    }
    INERT_FIELDS: ClassVar[frozenset[str]] = frozenset({"user"})
