"""Keeps a relayed request from an HTTP worker that would drop one of its fields."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.preparation.audit import Audit, is_default, no_engine_reads
from tokenway_pipeline.preparation.fields import Fields
from tokenway_pipeline.preparation.prepared import Route
from tokenway_pipeline.protocols.common import Body
from tokenway_pipeline.protocols.embeddings import EmbeddingRequest
from tokenway_pipeline.protocols.generate import GenerateRequest
from tokenway_pipeline.protocols.openai import ChatRequest, CompletionRequest, StreamOptions
from tokenway_pipeline.protocols.servers import Rule
from tokenway_pipeline.protocols.tokens import TokenizeChatRequest

_SGLANG_ROUTES = frozenset({Route.GENERATE, Route.ENCODE, Route.TOKENIZE, Route.DETOKENIZE})
_LONGEST_DEFAULT_BYTES = 256
_SCHEMAS: Mapping[Route, type[Body]] = {
    Route.GENERATE: GenerateRequest,
    Route.CHAT: ChatRequest,
    Route.COMPLETIONS: CompletionRequest,
    Route.EMBEDDINGS: EmbeddingRequest,
    Route.TOKENIZE: TokenizeChatRequest,
}


def respell(body: bytes, raw: Mapping[str, Raw], route: Route) -> tuple[bytes, Mapping[str, Raw]]:
    """The body and its fields, with those that the engines spell differently in their terms."""
    changes = _SCHEMAS.get(route, Body).for_http_worker(Fields(raw).__getitem__)
    if not changes:
        return body, raw
    raw = {**raw, **{name: Raw(msgspec.json.encode(value)) for name, value in changes.items()}}
    return msgspec.json.encode(raw), raw


def review_dialect(fields: Fields, route: Route, pool: Pool) -> Audit:
    audit = Audit()
    if any(worker.profile.model_names for worker in pool.workers):
        if route in _SGLANG_ROUTES:
            audit.need(route.value, Feature.SGLANG_HTTP)
        elif route.generates and isinstance(fields["rid"], list):
            audit.need("rid", Feature.SGLANG_HTTP)
    rules = _SCHEMAS.get(route, Body).ENGINE_FIELDS
    for name in fields.raw:
        if (rule := rules.get(name)) and fields.is_set(name) and _asks(fields, name, rule.default):
            _review(name, rule, pool, audit)
    if route.generates and isinstance(options := fields["stream_options"], dict):
        for name, value in options.items():
            if (rule := StreamOptions.ENGINE_FIELDS.get(name)) and value:
                _review(f"stream_options.{name}", rule, pool, audit)
    return audit


def _asks(fields: Fields, name: str, default: Any) -> bool:
    """A long value, such as a prompt's ids or an image, is no default and need not be read."""
    return len(fields.raw[name]) > _LONGEST_DEFAULT_BYTES or not is_default(fields[name], default)


def _review(name: str, rule: Rule, pool: Pool, audit: Audit) -> None:
    if rule.needs is Feature.ENGINE_HTTP:
        return
    has_engine = any(Feature.SGLANG_OR_VLLM_HTTP in w.profile.features for w in pool.workers)
    # Other servers take some of vLLM's and OpenAI's fields, and do not say which.
    if rule.is_hint or not (has_engine or rule.needs is Feature.SGLANG_HTTP):
        audit.warn(name, "passed on, but the worker is not known to honour it")
    elif rule.needs is None:
        raise no_engine_reads(name)
    else:
        audit.need(name, rule.needs)
