"""The bodies of `/v1/tokenize` and `/v1/detokenize`, as SGLang takes them."""

from tokenway_pipeline.protocols.common import Body, Texts, TokenIdBatch, TokenIds
from tokenway_pipeline.protocols.openai import Conversation


class TokenizeTextRequest(Body):
    model: str | None = None
    prompt: str | Texts
    add_special_tokens: bool = True


class TokenizeChatRequest(Conversation):
    model: str | None = None
    add_special_tokens: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds | TokenIdBatch
    skip_special_tokens: bool = True
