"""Stage 1: check the request, and make its samples or keep its body for an HTTP worker."""

import asyncio

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.fleet import Catalog, LiveFleet, Pool, can_serve
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.ports.observer import Stopwatch
from tokenway_pipeline.preparation.audit import Audit, refuse_unmet_needs
from tokenway_pipeline.preparation.bodies import Payload, validate
from tokenway_pipeline.preparation.generation import Task
from tokenway_pipeline.preparation.pools import (
    Target,
    find_pool,
    read_loras,
    warn_of_stand_in,
)
from tokenway_pipeline.preparation.prepared import Prepared, Request
from tokenway_pipeline.preparation.samples import make_samples
from tokenway_pipeline.traffic import Ticket


async def prepare(request: Request, fleet: LiveFleet, ticket: Ticket) -> Prepared:
    watch = Stopwatch(ticket.observer)
    if request.dialect.recalls:
        request = await request.dialect.recall(request)
    catalog = fleet.catalog
    tokenizes = any(pool.model for pool in catalog.pools.values())
    quick_bytes = Tokenizer.QUICK_CHARS if tokenizes else request.dialect.quick_relay_bytes
    if len(request.body) + request.recalled_bytes <= quick_bytes:
        prepared = _prepare(request, catalog)
    else:  # A long prompt would hold up every other client's tokens.
        prepared = await asyncio.to_thread(_prepare, request, catalog)
    watch.lap("preparation")
    ticket.name(prepared.id, [part for job in prepared.jobs for part in job.part_ids])
    return prepared


def _prepare(request: Request, catalog: Catalog) -> Prepared:
    payload, task = request.dialect.decode(request.body), request.dialect.task
    may_relay = any(pool.relay_workers for pool in catalog.pools.values())
    if not may_relay and task is not Task.RELAY_ONLY:
        payload.parsed()  # It will be needed whole, so it is not split first.
    pool = find_pool(catalog, name := payload.get("model"))
    if pool.model is None or task is Task.RELAY_ONLY:
        prepared = _as_relay(request, payload, pool)
    elif task is Task.ANSWER:
        prepared = _answered(request, payload, pool, pool.model)
    elif pool.relay_workers:
        prepared = _either_way(request, payload, pool, pool.model)
    else:
        prepared = _as_samples(request, payload, pool, pool.model)
    if not name or name == pool.name:
        return prepared
    lora = next((lora for job in prepared.jobs[:1] for lora in job.loras), None)
    warning = warn_of_stand_in(catalog, name, pool, lora)
    return replace(prepared, warnings=[warning, *prepared.warnings]) if warning else prepared


def _as_samples(request: Request, payload: Payload, pool: Pool, model: Model) -> Prepared:
    dialect, workers, audit = request.dialect, pool.token_workers, Audit()
    dialect.refuse_wrong_task(pool, workers)
    body = validate(dialect.schemas[0], payload.parsed())
    audit.review_extras(body)
    # Before the prompt is read, since one of these fields may stand in for it.
    refuse_unmet_needs(audit.needs, workers)
    loras = read_loras(payload.get("model"), payload.get("lora_path"), pool, workers)
    generation = dialect.read(body, audit)
    target = Target(pool, model, request.routing_key(payload), loras, request.settings)
    try:
        samples = make_samples(generation, target, audit, embeds=dialect.task is Task.EMBED)
        writer = dialect.writer(body, generation, model, request)
        refuse_unmet_needs(audit.needs, workers)
    except FieldError as error:
        if rename := generation.rename:
            error.message, error.param = rename(error.message), rename(error.param or "")
        raise
    warnings = audit.warning_texts()
    if generation.rename:
        warnings = list(map(generation.rename, warnings))
    return Prepared(generation.id, samples, generation.stream, writer, warnings)


def _as_relay(request: Request, payload: Payload, pool: Pool) -> Prepared:
    prepared = request.dialect.as_relay(request, payload, pool)
    refuse_unmet_needs(prepared.jobs[0].needs, pool.relay_workers)
    return prepared


def _answered(request: Request, payload: Payload, pool: Pool, model: Model) -> Prepared:
    audit = Audit()
    answer = request.dialect.answer(payload.parsed(), model, audit)
    if not audit.needs:
        return Prepared(new_id(), (), False, None, audit.warning_texts(), encode(answer))
    if pool.relay_workers:
        return _as_relay(request, payload, pool)
    field, feature = next(iter(audit.needs.items()))
    raise FieldError(field, f"takes {feature.value}", code="unsupported_parameter")


def _either_way(request: Request, payload: Payload, pool: Pool, model: Model) -> Prepared:
    """For a pool with both kinds of worker: the kind that honours every field, or else both."""
    try:
        prepared = _as_samples(request, payload, pool, model)
    except FieldError as error:
        if error.code == "unsupported_parameter" or error.names_the_unknown:
            return _as_relay(request, payload, pool)
        raise
    try:
        relayed = _as_relay(request, payload, pool)
    except FieldError:
        return prepared
    sample, relay = prepared.jobs[0], relayed.jobs[0]
    if can_serve(pool.relay_workers, relay.needs.values(), healthy=True) and (
        prepared.warnings or not can_serve(pool.token_workers, sample.needs.values(), healthy=True)
    ):
        return relayed
    if relayed.warnings or len(prepared.jobs) > 1 or (prepared.writer and prepared.writer.saves):
        return prepared
    twin = replace(relay, id=prepared.id, id_is_unused=False)
    return replace(prepared, jobs=[replace(sample, relay=twin)])
