"""Stage 1: check the request, and make its tokens or keep its body for an HTTP worker."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.fleet import Fleet, Pool
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.embeddings import prepare_embeddings
from tokenway_pipeline.preparation.fields import Fields
from tokenway_pipeline.preparation.generate import prepare_generate
from tokenway_pipeline.preparation.loras import UnknownLoraError, read_loras
from tokenway_pipeline.preparation.mixed import either_way
from tokenway_pipeline.preparation.openai import prepare_chat, prepare_completion
from tokenway_pipeline.preparation.parsing import as_utf8, parse_object, split_object, validate
from tokenway_pipeline.preparation.pools import find_pool
from tokenway_pipeline.preparation.prepared import (
    ROUTING_KEY_HEADER,
    Prepared,
    Request,
    Route,
)
from tokenway_pipeline.preparation.refusals import refuse_unmet_needs, refuse_wrong_task
from tokenway_pipeline.preparation.relay import prepare_relay
from tokenway_pipeline.preparation.target import Target
from tokenway_pipeline.protocols.common import ModelFields
from tokenway_pipeline.protocols.embeddings import EmbeddingRequest
from tokenway_pipeline.protocols.generate import GenerateRequest
from tokenway_pipeline.protocols.openai import ChatRequest, CompletionRequest

_ROUTES: Mapping[Route, tuple[type[ModelFields], Callable[[Any, Target, Audit], Prepared]]] = {
    Route.GENERATE: (GenerateRequest, prepare_generate),
    Route.CHAT: (ChatRequest, prepare_chat),
    Route.COMPLETIONS: (CompletionRequest, prepare_completion),
    Route.EMBEDDINGS: (EmbeddingRequest, prepare_embeddings),
}
_QUICK_RELAY_BYTES = 1 << 20


async def prepare(request: Request, fleet: Fleet) -> Prepared:
    pools = fleet.pools
    tokenizes = any(pool.model for pool in pools.values())
    if len(request.body) <= (Tokenizer.QUICK_CHARS if tokenizes else _QUICK_RELAY_BYTES):
        return _prepare(request, pools)
    # A long prompt would hold up every other client's tokens.
    return await asyncio.to_thread(_prepare, request, pools)


def _prepare(request: Request, pools: Mapping[str, Pool]) -> Prepared:
    body = as_utf8(request.body)
    only = next(iter(pools.values())) if len(pools) == 1 else None
    if only and only.model and not only.relays and request.route in _ROUTES:
        return _prepare_samples(request, body, only, only.model)
    raw = split_object(body)
    pool = find_pool(pools, Fields(raw)["model"])

    def as_relay() -> Prepared:
        if request.route.generates or (request.route is Route.EMBEDDINGS and pool.has_embedder()):
            refuse_wrong_task(request.route, pool, relays=True)
        prepared = prepare_relay(request, body, raw, pool)
        refuse_unmet_needs(prepared.jobs[0].needs, pool, relays=True)
        return prepared

    if pool.model is None or request.route not in _ROUTES:
        return as_relay()
    try:
        prepared = _prepare_samples(request, body, pool, pool.model)
    except FieldError as error:
        if pool.relays and (
            error.code == "unsupported_parameter" or isinstance(error, UnknownLoraError)
        ):
            return as_relay()
        raise
    return either_way(prepared, as_relay, pool) if pool.relays else prepared


def _prepare_samples(request: Request, body: bytes, pool: Pool, model: Model) -> Prepared:
    refuse_wrong_task(request.route, pool, relays=False)
    schema, prepare_route = _ROUTES[request.route]
    fields = validate(schema, parse_object(body))
    audit = Audit()
    audit.review_extras(fields)
    # Before the prompt is read, since one of these fields may stand in for it.
    refuse_unmet_needs(audit.needs, pool, relays=False)
    loras = read_loras(fields.model, fields.lora_path, pool, relays=False)
    target = Target(pool, model, request.headers.get(ROUTING_KEY_HEADER) or None, loras)
    prepared = prepare_route(fields, target, audit)
    refuse_unmet_needs(audit.needs, pool, relays=False)
    return prepared
