"""How a token is named beside its logprob."""

from dataclasses import dataclass
from functools import lru_cache

from msgspec import Raw

from tokenway_pipeline.model.tokenizer import Tokenizer, TokenTable
from tokenway_pipeline.processing.choice import encode


@dataclass(frozen=True, slots=True)
class TokenLabels:
    text: TokenTable[str]  # a part of a character reads as U+FFFD
    distinct_text: TokenTable[str]  # a part of a character reads as `bytes:\xe2\x80`
    byte_values: TokenTable[Raw]


@lru_cache(maxsize=32)
def token_labels(tokenizer: Tokenizer) -> TokenLabels:
    piece = tokenizer.piece
    return TokenLabels(
        text=TokenTable(lambda token_id: piece(token_id).decode(errors="replace")),
        distinct_text=TokenTable(lambda token_id: _distinct_text(piece(token_id))),
        byte_values=TokenTable(lambda token_id: Raw(encode(list(piece(token_id))))),
    )


def _distinct_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
