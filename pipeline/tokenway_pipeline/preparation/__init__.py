"""Stage 1: check the request, and make its tokens or keep its body for an HTTP worker."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Raw

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.fleet import Catalog, Pool
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.dialects import respell
from tokenway_pipeline.preparation.embeddings import prepare_embeddings
from tokenway_pipeline.preparation.fields import Fields
from tokenway_pipeline.preparation.generate import prepare_generate
from tokenway_pipeline.preparation.loras import UnknownLoraError, read_loras
from tokenway_pipeline.preparation.mixed import either_way
from tokenway_pipeline.preparation.openai import prepare_chat, prepare_completion
from tokenway_pipeline.preparation.parsing import as_utf8, parse_object, split_object, validate
from tokenway_pipeline.preparation.pools import find_pool, warn_of_stand_in
from tokenway_pipeline.preparation.prepared import (
    ROUTING_KEY_HEADER,
    Prepared,
    Request,
    Route,
    Sample,
)
from tokenway_pipeline.preparation.refusals import refuse_unmet_needs, refuse_wrong_task
from tokenway_pipeline.preparation.relay import prepare_relay
from tokenway_pipeline.preparation.target import Target
from tokenway_pipeline.protocols.common import ModelFields
from tokenway_pipeline.protocols.embeddings import EmbeddingRequest
from tokenway_pipeline.protocols.generate import GenerateRequest
from tokenway_pipeline.protocols.openai import ChatRequest, CompletionRequest
from tokenway_pipeline.records import replace

_ROUTES: Mapping[Route, tuple[type[ModelFields], Callable[[Any, Target, Audit], Prepared]]] = {
    Route.GENERATE: (GenerateRequest, prepare_generate),
    Route.CHAT: (ChatRequest, prepare_chat),
    Route.COMPLETIONS: (CompletionRequest, prepare_completion),
    Route.EMBEDDINGS: (EmbeddingRequest, prepare_embeddings),
}
_QUICK_RELAY_BYTES = 1 << 20


async def prepare(request: Request, catalog: Catalog) -> Prepared:
    tokenizes = any(pool.model for pool in catalog.pools.values())
    if len(request.body) <= (Tokenizer.QUICK_CHARS if tokenizes else _QUICK_RELAY_BYTES):
        return _prepare(request, catalog)
    # A long prompt would hold up every other client's tokens.
    return await asyncio.to_thread(_prepare, request, catalog)


def _prepare(request: Request, catalog: Catalog) -> Prepared:
    body, pools = as_utf8(request.body), catalog.pools
    only = next(iter(pools.values())) if len(pools) == 1 else None
    if only and only.model and not only.relays and request.route in _ROUTES:
        document = parse_object(body)
        pool = find_pool(catalog, name := document.get("model"))
        prepared = _prepare_samples(request, document, pool, only.model)
    else:
        raw = split_object(body)
        pool = find_pool(catalog, name := Fields(raw)["model"])
        prepared = _prepare_either_kind(request, body, raw, pool)
    if not name or name == pool.name:
        return prepared
    job = prepared.jobs[0]
    lora = job.lora if isinstance(job, Sample) else next(iter(job.loras), None)
    warning = warn_of_stand_in(catalog, name, pool, lora)
    return replace(prepared, warnings=[warning, *prepared.warnings]) if warning else prepared


def _prepare_either_kind(
    request: Request, body: bytes, raw: Mapping[str, Raw], pool: Pool
) -> Prepared:
    def as_relay() -> Prepared:
        if request.route.generates or (request.route is Route.EMBEDDINGS and pool.has_embedder()):
            refuse_wrong_task(request.route, pool, relays=True)
        prepared = prepare_relay(request, *respell(body, raw, request.route), pool)
        refuse_unmet_needs(prepared.jobs[0].needs, pool, relays=True)
        return prepared

    if pool.model is None or request.route not in _ROUTES:
        return as_relay()
    try:
        prepared = _prepare_samples(request, parse_object(body), pool, pool.model)
    except FieldError as error:
        if pool.relays and (
            error.code == "unsupported_parameter" or isinstance(error, UnknownLoraError)
        ):
            return as_relay()
        raise
    return either_way(prepared, as_relay, pool) if pool.relays else prepared


def _prepare_samples(
    request: Request, document: dict[str, Any], pool: Pool, model: Model
) -> Prepared:
    refuse_wrong_task(request.route, pool, relays=False)
    schema, prepare_route = _ROUTES[request.route]
    fields = validate(schema, document)
    audit = Audit()
    audit.review_extras(fields)
    # Before the prompt is read, since one of these fields may stand in for it.
    refuse_unmet_needs(audit.needs, pool, relays=False)
    loras = read_loras(fields.model, fields.lora_path, pool, relays=False)
    target = Target(pool, model, request.headers.get(ROUTING_KEY_HEADER) or None, loras)
    prepared = prepare_route(fields, target, audit)
    refuse_unmet_needs(audit.needs, pool, relays=False)
    return prepared
