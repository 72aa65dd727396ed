"""`/tokenize` and `/detokenize`, answered by the router itself. SGLang has them under /v1 too."""

from typing import Any, ClassVar, cast

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.dialects.openai.schemas import switch_for_http_worker
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import validate
from tokenway_pipeline.preparation.conversation import Conversation, with_template_fields
from tokenway_pipeline.preparation.field_rules import Rules, sglang, vllm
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

_VLLM_FIELDS = {
    **vllm("chat_template", "response_format", "media_io_kwargs", "mm_processor_kwargs"),
    **vllm(return_token_strs=False),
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
        **vllm("documents", add_generation_prompt=True),
    }

    @classmethod
    def for_http_worker(cls, read: Reader) -> dict[str, Any]:
        return switch_for_http_worker(read)


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds | TokenIdBatch
    skip_special_tokens: bool = True

    ENGINE_FIELDS: ClassVar[Rules] = sglang(skip_special_tokens=False)  # vLLM skips none.


class TokenRelay(RelayRules):
    """For a model of which the router has no tokenizer."""

    lora_spelling = LoraSpelling.IRRELEVANT
    runs_the_model = False

    def __init__(self, path: str, schema: type[Body]) -> None:
        self.schema = schema
        self.needs = Feature.SGLANG_HTTP if path.startswith("/v1") else Feature.SGLANG_OR_VLLM_HTTP


class TokenizeDialect(Dialect[Body]):
    task = Task.ANSWER
    schemas = (TokenizeTextRequest, TokenizeChatRequest)
    summary = "Text or messages to ids"

    def __init__(self, path: str) -> None:
        self.path, self.relay = path, TokenRelay(path, TokenizeChatRequest)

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
    task = Task.ANSWER
    schemas = (DetokenizeRequest,)
    summary = "Ids to text"

    def __init__(self, path: str) -> None:
        self.path, self.relay = path, TokenRelay(path, DetokenizeRequest)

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
        if batch or self.path != "/detokenize":
            return {"text": texts if batch else texts[0]}
        # vLLM's clients read `prompt`, in which special tokens stay unless they say otherwise.
        skips = fields.get("skip_special_tokens") is not None and request.skip_special_tokens
        ids = cast(list[int], request.tokens)
        return {"text": texts[0], "prompt": model.tokenizer.decode(ids, skip_special_tokens=skips)}
