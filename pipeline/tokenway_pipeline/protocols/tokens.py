"""The bodies of `/v1/tokenize` and `/v1/detokenize`, as SGLang takes them."""

from typing import Any, ClassVar

from tokenway_pipeline.protocols.common import Body, Reader, Texts, TokenIdBatch, TokenIds
from tokenway_pipeline.protocols.openai import Conversation, switch_for_http_worker
from tokenway_pipeline.protocols.servers import Rules, no_engine

# vLLM reads these on a route of its own, to which nothing is relayed.
_VLLM_FIELDS = {
    **no_engine("chat_template", "response_format", "media_io_kwargs", "mm_processor_kwargs"),
    **no_engine(return_token_strs=False),
}


class TokenizeTextRequest(Body):
    model: str | None = None
    prompt: str | Texts
    add_special_tokens: bool = True

    ENGINE_FIELDS: ClassVar[Rules] = _VLLM_FIELDS


class TokenizeChatRequest(Conversation):
    model: str | None = None

    ENGINE_FIELDS: ClassVar[Rules] = {
        **_VLLM_FIELDS,
        **no_engine("documents", add_generation_prompt=True),
    }

    @classmethod
    def for_http_worker(cls, read: Reader) -> dict[str, Any]:
        return switch_for_http_worker(read)


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds | TokenIdBatch
    skip_special_tokens: bool = True
