"""Answers `/v1/tokenize` and `/v1/detokenize` from the router's own tokenizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.fleet import Catalog
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.openai import with_template_fields
from tokenway_pipeline.preparation.parsing import as_utf8, parse_object, validate
from tokenway_pipeline.preparation.pools import find_pool, warn_of_stand_in
from tokenway_pipeline.preparation.prepared import Route
from tokenway_pipeline.preparation.prompts import (
    check_ids,
    check_sample_count,
    encode_text,
    is_batch,
)
from tokenway_pipeline.preparation.rendering import render_chat
from tokenway_pipeline.preparation.tools import read_offer
from tokenway_pipeline.protocols.tokens import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
)

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Answer:
    body: Json
    warnings: list[str]


def answer_locally(route: Route, body: bytes, catalog: Catalog) -> Answer | None:
    """None where only an HTTP worker can answer."""
    fields = parse_object(as_utf8(body))
    pool, audit = find_pool(catalog, fields.get("model")), Audit()
    if pool.model is None:
        return None
    reply = LOCAL_ROUTES[route](fields, pool.model, audit)
    if not audit.needs:
        stand_in = warn_of_stand_in(catalog, fields.get("model"), pool)
        return Answer(reply, [*filter(None, [stand_in]), *audit.warning_texts()])
    if pool.relays:
        return None
    field, feature = next(iter(audit.needs.items()))
    raise FieldError(field, f"takes {feature.value}", code="unsupported_parameter")


def _tokenize(fields: Json, model: Model, audit: Audit) -> Json:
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
    rows = [encode_text(text, field, model, request.add_special_tokens).tolist() for text in texts]
    return {
        "tokens": rows[0] if isinstance(given, str) else rows,
        "count": len(rows[0]) if isinstance(given, str) else [len(row) for row in rows],
        "max_model_len": model.context_length,
    }


def _detokenize(fields: Json, model: Model, audit: Audit) -> Json:
    request = validate(DetokenizeRequest, fields)
    audit.review_extras(request)
    batch = is_batch(request.tokens)
    texts = []
    for ids in cast(list[list[int]], request.tokens if batch else [request.tokens]):
        check_ids(ids, "tokens", model)
        texts.append(model.tokenizer.decode(ids, skip_special_tokens=request.skip_special_tokens))
    return {"text": texts if batch else texts[0]}


LOCAL_ROUTES: Mapping[Route, Callable[[Json, Model, Audit], Json]] = {
    Route.TOKENIZE: _tokenize,
    Route.DETOKENIZE: _detokenize,
}
