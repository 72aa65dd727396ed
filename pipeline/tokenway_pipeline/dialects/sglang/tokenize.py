"""`/v1/tokenize` and `/v1/detokenize` as SGLang takes them, answered by the router itself."""

from typing import Any, ClassVar, cast

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.dialects.openai.schemas import switch_for_http_worker
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import validate
from tokenway_pipeline.preparation.conversation import Conversation, with_template_fields
from tokenway_pipeline.preparation.field_rules import Rules, no_engine
from tokenway_pipeline.preparation.generation import Task
from tokenway_pipeline.preparation.prompts import (
    check_ids,
    check_sample_count,
    encode_text,
    is_batch,
)
from tokenway_pipeline.preparation.rendering import render_chat
from tokenway_pipeline.preparation.schemas import Body, Reader, Texts, TokenIdBatch, TokenIds
from tokenway_pipeline.preparation.tools import read_offer
from tokenway_pipeline.relay.rules import LoraSpelling, RelayRules

# vLLM reads these on a route of its own, to which nothing is relayed.
_VLLM_FIELDS = {
    **no_engine("chat_template", "response_format", "media_io_kwargs", "mm_processor_kwargs"),
    **no_engine(return_token_strs=False),
}


Json = dict[str, Any]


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


class TokenRelay(RelayRules):
    """For a model of which the router has no tokenizer."""

    only_on_sglang = True
    lora_spelling = LoraSpelling.IRRELEVANT

    def __init__(self, schema: type[Body]) -> None:
        self.schema = schema


class TokenizeDialect(Dialect[Body]):
    path = "/v1/tokenize"
    task = Task.ANSWER
    relay = TokenRelay(TokenizeChatRequest)
    schemas = (TokenizeTextRequest, TokenizeChatRequest)
    summary = "Text or messages to ids"

    def answer(self, fields: Json, model: Model, audit: Audit) -> Json:
        if (fields.get("prompt") is None) == (fields.get("messages") is None):
            raise FieldError("prompt", "give either prompt or messages")
        request: TokenizeChatRequest | TokenizeTextRequest
        given: str | list[str]
        if fields.get("prompt") is None:
            request, field = validate(TokenizeChatRequest, fields), "messages"
            request = with_template_fields(request, model, audit)
            given = render_chat(request, read_offer(request), model.chat_template, audit)
        else:
            request, field = validate(TokenizeTextRequest, fields), "prompt"
            given = request.prompt
        audit.review_extras(request)
        texts = [given] if isinstance(given, str) else given
        check_sample_count(len(texts), field)
        rows = [
            encode_text(text, field, model, request.add_special_tokens).tolist() for text in texts
        ]
        return {
            "tokens": rows[0] if isinstance(given, str) else rows,
            "count": len(rows[0]) if isinstance(given, str) else [len(row) for row in rows],
            "max_model_len": model.context_length,
        }


class DetokenizeDialect(Dialect[DetokenizeRequest]):
    path = "/v1/detokenize"
    task = Task.ANSWER
    relay = TokenRelay(DetokenizeRequest)
    schemas = (DetokenizeRequest,)
    summary = "Ids to text"

    def answer(self, fields: Json, model: Model, audit: Audit) -> Json:
        request = validate(DetokenizeRequest, fields)
        audit.review_extras(request)
        batch = is_batch(request.tokens)
        texts = []
        for ids in cast(list[list[int]], request.tokens if batch else [request.tokens]):
            check_ids(ids, "tokens", model)
            texts.append(
                model.tokenizer.decode(ids, skip_special_tokens=request.skip_special_tokens)
            )
        return {"text": texts if batch else texts[0]}
