"""The APIs that clients speak. Adding one is a folder here, and a row of this table."""

from collections.abc import Mapping
from typing import Any

from tokenway_pipeline.dialects.anthropic.messages import CountTokensDialect, MessagesDialect
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.dialects.openai.chat import ChatDialect
from tokenway_pipeline.dialects.openai.completions import CompletionsDialect
from tokenway_pipeline.dialects.openai.embeddings import EmbeddingsDialect
from tokenway_pipeline.dialects.passthrough import PASSTHROUGH
from tokenway_pipeline.dialects.responses import ResponsesDialect
from tokenway_pipeline.dialects.responses.storing import ResponseStore
from tokenway_pipeline.dialects.sglang.generate import GenerateDialect
from tokenway_pipeline.dialects.sglang.tokenize import DetokenizeDialect, TokenizeDialect

DIALECTS: Mapping[str, Dialect[Any]] = {
    dialect.path: dialect
    for dialect in (
        GenerateDialect(),
        ChatDialect(),
        CompletionsDialect(),
        EmbeddingsDialect(),
        MessagesDialect(),
        CountTokensDialect(),
        TokenizeDialect("/v1/tokenize"),
        TokenizeDialect("/tokenize"),
        DetokenizeDialect("/v1/detokenize"),
        DetokenizeDialect("/detokenize"),
        ResponsesDialect(ResponseStore(None, 0)),  # The router serves one with its own store.
        *PASSTHROUGH,
    )
}
