"""Stage 1: check the request, and make its samples or keep its body for an HTTP worker."""

import asyncio
from collections.abc import Mapping

import numpy as np

from tokenway_pipeline.base.allowance import try_on_loop
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.fleet import Catalog, LiveFleet, Pool, Worker, can_serve
from tokenway_pipeline.fleet.features import RELAY_FEATURES, Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.ports.observer import Stopwatch
from tokenway_pipeline.preparation.allowed_models import AllowedModels
from tokenway_pipeline.preparation.audit import Audit, refuse_unmet_needs
from tokenway_pipeline.preparation.bodies import Payload, validate
from tokenway_pipeline.preparation.generation import Task
from tokenway_pipeline.preparation.pools import (
    Target,
    UnknownLoraError,
    find_pool,
    read_loras,
    resolve_alias,
    warn_of_stand_in,
)
from tokenway_pipeline.preparation.prepared import Prepared, Request, Sample
from tokenway_pipeline.preparation.priority import for_samples, rank_of
from tokenway_pipeline.preparation.salting import SALT_FLAG, salted
from tokenway_pipeline.preparation.samples import make_samples
from tokenway_pipeline.traffic import Ticket

_QUICK_PROMPTS = 128
_MODEST_BYTES, _MODEST_VALUES = 128 << 10, 4096
_HISTORY_LENGTHS = range(3, 129)  # from a question, its answer and the next question on


async def prepare(request: Request, fleet: LiveFleet, ticket: Ticket) -> Prepared:
    watch = Stopwatch(ticket.observer)
    if request.dialect.recalls:
        request = await request.dialect.recall(request)
    if request.needs_tokens:
        name = request.dialect.decode(request.body).get("model")
        allowed = AllowedModels(request.tenant, fleet.catalog)
        await fleet.load_model(allowed.find_pool(allowed.resolve_alias(name) or name))
    catalog = fleet.catalog
    prepared, payload = _prepare_if_quick(request, catalog)
    if prepared is None:  # It would hold up every other client's tokens.
        prepared = await asyncio.to_thread(_prepare, request, catalog, payload)
    watch.lap("preparation")
    if prepared.jobs:
        ticket.usage.model, ticket.usage.jobs = prepared.jobs[0].pool.name, prepared.jobs
        if ticket.charge is not None:
            await ticket.charge.take_tokens()
    ticket.name(
        prepared.id, [part for job in prepared.jobs for part in job.part_ids], request.alias
    )
    return prepared


def _prepare_if_quick(request: Request, catalog: Catalog) -> tuple[Prepared | None, Payload | None]:
    """Or else the payload, if that has been decoded and is still untouched."""
    tokenizes = any(pool.model for pool in catalog.pools.values())
    quick_bytes = Tokenizer.QUICK_CHARS if tokenizes else request.dialect.quick_relay_bytes
    history = None if request.recalled_bytes else request.dialect.history_field
    if len(request.body) + request.recalled_bytes <= quick_bytes:
        payload = _decode(request, catalog)
        if _is_large_batch(request, payload):
            return None, payload
    elif history and _is_modest(request.body):
        # Little of a history is new, and the hop to a thread would be much of what it costs.
        payload = _decode(request, catalog)
        if payload.count_items(history) not in _HISTORY_LENGTHS:
            return None, payload
    else:
        return None, None
    if history:
        return try_on_loop(_prepare, request, catalog, payload), None
    return _prepare(request, catalog, payload), None


def _decode(request: Request, catalog: Catalog) -> Payload:
    payload, task = request.dialect.decode(request.body), request.dialect.task
    may_relay = any(pool.relay_workers for pool in catalog.pools.values())
    if not may_relay and task is not Task.RELAY_ONLY:
        payload.parsed()  # It will be needed whole, so it is not split first.
    return payload


def _is_modest(body: bytes) -> bool:
    """Whether it is quick to decode and to check. Each value but the first follows a comma."""
    if len(body) > _MODEST_BYTES:
        return False
    commas = np.count_nonzero(np.frombuffer(body, np.uint8) == ord(","))
    return bool(commas <= _MODEST_VALUES)


def _is_large_batch(request: Request, payload: Payload) -> bool:
    if len(request.body) < _QUICK_PROMPTS * len("[0],"):
        return False
    dialect = request.dialect
    for name in ("input",) if dialect.task is Task.EMBED else dialect.relay.prompt_fields:
        if payload.count_items(name) > _QUICK_PROMPTS:
            return True
    return False


def _prepare(request: Request, catalog: Catalog, payload: Payload | None) -> Prepared:
    payload, task = payload or _decode(request, catalog), request.dialect.task
    name = payload.get("model")
    allowed = None if request.tenant.models is None else AllowedModels(request.tenant, catalog)
    if catalog.model_aliases and (
        meant := allowed.resolve_alias(name) if allowed else resolve_alias(catalog, name)
    ):
        name, payload = meant, payload.with_field("model", meant)
    pool = allowed.find_pool(name) if allowed else find_pool(catalog, name)
    tokenizes = request.samples_over_http or pool.token_only_workers
    try:
        if pool.model is None or task is Task.RELAY_ONLY or not tokenizes:
            prepared = _as_relay(request, payload, pool)
        elif task is Task.ANSWER:
            prepared = _answered(request, payload, pool, pool.model)
        elif pool.relay_workers and not request.needs_tokens:
            prepared = _either_way(request, payload, pool, pool.model)
        else:
            prepared = _as_samples(request, payload, pool, pool.model)
    except UnknownLoraError as error:  # It lists every tenant's adapters.
        raise allowed.refusal(error.name) if allowed else error from None
    if allowed and task is not Task.ANSWER:
        allowed.check(prepared.jobs, payload)
    if not name or name == pool.name:
        return prepared
    lora = next((lora for job in prepared.jobs[:1] for lora in job.loras), None)
    warning = warn_of_stand_in(catalog, name, pool, lora)
    return replace(prepared, warnings=[warning, *prepared.warnings]) if warning else prepared


def _as_samples(request: Request, payload: Payload, pool: Pool, model: Model) -> Prepared:
    dialect, over_http, audit = request.dialect, request.samples_over_http, Audit()
    # SGLang stores the sampling masks too, and rows that the router could not trim at its stop.
    if over_http and payload.get("return_outputs_via_store"):
        over_http = False
        if not pool.token_only_workers:
            raise _only_relayed("return_outputs_via_store")
    workers = pool.sample_takers(over_http=over_http)
    dialect.refuse_wrong_task(pool, workers)
    body = validate(dialect.schemas[0], payload.parsed())
    audit.review_extras(body)
    if isolates := request.settings.isolates_caches:
        # Only vLLM's own server takes a salt with an embedding.
        audit.need(
            SALT_FLAG, Feature.VLLM_HTTP if dialect.task is Task.EMBED else Feature.CACHE_KEYS
        )
    # Before the prompt is read, since one of these fields may stand in for it.
    _refuse_what_no_sample_gets(audit.needs, workers)
    loras = read_loras(payload.get("model"), payload.get("lora_path"), pool, workers)
    generation = dialect.read(body, audit)
    key, owner = request.routing_key(payload), request.tenant.owner if isolates else ""
    target = Target(pool, model, key, loras, request.settings, over_http, owner)
    try:
        samples = make_samples(generation, target, audit, embeds=dialect.task is Task.EMBED)
        if (given := payload.get("priority")) is not None:
            rank, priority = (
                rank_of(given, pool),
                for_samples(given, request.tenant, workers, audit),
            )
            samples = [replace(sample, rank=rank, priority=priority) for sample in samples]
        writer = dialect.writer(body, generation, model, request)
        _refuse_what_no_sample_gets(audit.needs, workers)
    except FieldError as error:
        if rename := generation.rename:
            error.message, error.param = rename(error.message), rename(error.param or "")
        raise
    if isolates:
        samples = [salted(sample, request.tenant) for sample in samples]
    warnings = audit.warning_texts() if audit.warnings else []
    if generation.rename:
        warnings = list(map(generation.rename, warnings))
    return Prepared(generation.id, samples, generation.stream, writer, warnings)


def _refuse_what_no_sample_gets(needs: Mapping[str, Feature], workers: list[Worker]) -> None:
    if not needs:
        return
    refuse_unmet_needs(needs, workers)
    for field, feature in needs.items():
        if feature in RELAY_FEATURES:
            raise _only_relayed(field)


def _only_relayed(field: str) -> FieldError:
    cause = "only a relayed request can have it, and this one must go as token ids"
    return FieldError(field, cause, code="unsupported_parameter")


def _as_relay(request: Request, payload: Payload, pool: Pool) -> Prepared:
    if request.needs_tokens:
        cause = f"{request.dialect.path} on {pool.name!r} cannot be served from token ids"
        raise FieldError("model", cause, code="unsupported_parameter")
    prepared = request.dialect.as_relay(request, payload, pool)
    refuse_unmet_needs(prepared.jobs[0].needs, pool.relay_workers)
    return prepared


def _answered(request: Request, payload: Payload, pool: Pool, model: Model) -> Prepared:
    audit = Audit()
    try:
        answer = request.dialect.answer(payload.parsed(), model, audit)
    except FieldError as error:
        if error.code == "unsupported_parameter" and pool.relay_workers:
            return _as_relay(request, payload, pool)
        raise
    if not audit.needs:
        return Prepared(new_id(), (), False, None, audit.warning_texts(), encode(answer))
    if pool.relay_workers and not request.needs_tokens:
        return _as_relay(request, payload, pool)
    field, feature = next(iter(audit.needs.items()))
    raise FieldError(field, f"takes {feature.value}", code="unsupported_parameter")


def _either_way(request: Request, payload: Payload, pool: Pool, model: Model) -> Prepared:
    """For a pool with both kinds of worker: the kind that honours every field, or else both."""
    try:
        prepared = _as_samples(request, payload, pool, model)
    except FieldError as error:
        if error.code != "unsupported_parameter" and not error.names_the_unknown:
            raise
        relayed = _as_relay(request, payload, pool)
        if not request.samples_over_http or error.param == "model":
            return relayed
        warning = f"{error.param}: makes the router relay the request, without its own parsers"
        return replace(relayed, warnings=[warning, *relayed.warnings])
    sample = prepared.jobs[0]
    assert isinstance(sample, Sample)
    if not (relay_workers := list(filter(sample.is_relayed_to, pool.relay_workers))):
        return prepared
    try:
        relayed = _as_relay(request, payload, pool)
    except FieldError:
        return prepared
    relay, takers = relayed.jobs[0], pool.sample_takers(over_http=sample.over_http)
    # A relay could land on a worker that takes samples, and would cost it the router's parsers.
    relay_is_better = prepared.warnings and len(relay_workers) == len(pool.relay_workers)
    if can_serve(relay_workers, relay.needs.values(), healthy=True) and (
        relay_is_better or not can_serve(takers, sample.needs.values(), healthy=True)
    ):
        return relayed
    if relayed.warnings or len(prepared.jobs) > 1 or (prepared.writer and prepared.writer.saves):
        return prepared
    twin = replace(relay, id=prepared.id, id_is_unused=False)
    return replace(prepared, jobs=[replace(sample, relay=twin)])
