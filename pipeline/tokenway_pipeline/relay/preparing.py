"""Reads a body for an HTTP worker as far as routing needs, and keeps it from one that would drop
a field."""

from typing import Any

from msgspec import Raw

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.fleet import Pool, can_serve
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.preparation.audit import Audit, is_default, no_engine_reads
from tokenway_pipeline.preparation.bodies import Fields, Payload
from tokenway_pipeline.preparation.extras import check_experts_start
from tokenway_pipeline.preparation.field_rules import Rule
from tokenway_pipeline.preparation.generation import Task
from tokenway_pipeline.preparation.pools import Loras, lora_in_model, read_loras
from tokenway_pipeline.preparation.prepared import Prepared, Request
from tokenway_pipeline.preparation.priority import may_pass_on, rank_of
from tokenway_pipeline.preparation.prompts import check_sample_count
from tokenway_pipeline.relay.job import RelayJob, prompt_bytes
from tokenway_pipeline.relay.rules import LoraSpelling, RelayRules
from tokenway_pipeline.relay.tenancy import tenant_fields

_LONGEST_DEFAULT_BYTES = 256
_LONG_BODY_BYTES = 2 << 20
_NULL = Raw(b"null")
# OpenAI's clients can send null in these, and an engine refuse it. Any other null goes as it came.
_NEVER_NULL = {
    *("model", "n", "stream", "echo", "logprobs", "tool_choice"),
    *("temperature", "top_p", "frequency_penalty", "presence_penalty"),
}


def prepare_relay(request: Request, payload: Payload, pool: Pool) -> Prepared:
    path, rules = request.dialect.path, request.dialect.relay
    body, fields = _respell(payload, rules)
    batch = next(filter(None, map(fields.items_of, rules.prompt_fields)), None)
    rid = fields["rid"] if rules.generates else None
    part_ids = _part_ids(rid)
    named = isinstance(rid, str) and rid != ""
    audit = _review_fields(fields, path, rules, pool)
    needs, rank = audit.needs, 0
    if "priority" in fields.raw and fields.is_set("priority"):
        rank = rank_of(fields["priority"], pool)
        if not may_pass_on(request.tenant, audit):
            fields = Fields({name: raw for name, raw in fields.raw.items() if name != "priority"})
            body = encode(fields.raw)
    if request.settings.has_tenants and (changes := tenant_fields(request, fields, pool, audit)):
        kept = {name: raw for name, raw in fields.raw.items() if name not in changes}
        fields = Fields(kept | {name: Raw(encode(new)) for name, new in changes.items() if new})
        body = encode(fields.raw)
    prompts, n = len(batch or [None]), rules.samples_per_prompt(fields)
    count = prompts * (n if isinstance(n, int) and n > 0 else 1)
    check_sample_count(count, "n")
    if not rules.generates:
        needs[f"{path} on a pair" if path in needs else path] = Feature.SINGLE_HTTP
    else:
        _check_what_the_router_knows(fields, rules, batch)
        if fields.is_on("return_outputs_via_store"):
            needs["return_outputs_via_store"] = Feature.OUTPUT_STORE
        # The engine gives all of a prompt's samples one bootstrap room, and older ones then hang.
        if count > prompts:
            needs["n"] = Feature.SINGLE_HTTP
    loras = _read_loras(fields, path, rules.lora_spelling, pool)
    if len(set(loras)) > 1:
        needs["lora_path"] = Feature.LORA_PATH
    start, stream = fields["routed_experts_start_len"], fields["stream"] is True
    outputs = frozenset(rules.asked_outputs(fields))
    relay = RelayJob(
        id=str(rid) if named else new_id(),
        id_is_unused=not named,
        part_ids=part_ids,
        pool=pool,
        routing_key=request.routing_key(payload),
        needs=needs,
        loras=loras,
        rank=rank,
        path=path,
        rules=rules,
        embeds=request.dialect.task is Task.EMBED,
        body=body,
        fields=fields,
        headers=request.headers,
        names_a_rank=fields.is_set("routed_dp_rank") or fields.is_set("data_parallel_rank"),
        is_batch=batch is not None,
        prompts=prompts,
        count=count,
        outputs=outputs,
        experts_start=start if isinstance(start, int) else 0,
        wants_prompt_logprobs=rules.wants_prompt_logprobs(fields),
        adds_usage_on_a_pair=stream
        and "routed_experts" in outputs
        and not rules.shows_usage(fields),
        long_prompt=prompt_bytes(fields, rules) if len(body) > _LONG_BODY_BYTES else None,
    )
    return Prepared(relay.id, [relay], stream, None, audit.warning_texts())


def _read_loras(fields: Fields, path: str, spelling: LoraSpelling, pool: Pool) -> Loras:
    model, workers = fields["model"], pool.relay_workers
    if spelling in (LoraSpelling.LORA_PATH, LoraSpelling.MODEL_OR_LORA_PATH):
        return read_loras(model, fields["lora_path"], pool, workers)
    # vLLM reads an adapter's name on every route.
    guesses = any(
        Feature.OPENAI_HTTP in w.profile.features and w.profile.loras is not None for w in workers
    )
    if spelling is LoraSpelling.IRRELEVANT or not lora_in_model(model, pool, guesses=guesses):
        return ()
    if spelling is LoraSpelling.NOWHERE and can_serve(workers, [Feature.LORA_PATH]):
        cause = f"SGLang takes no LoRA adapter on {path}"
        raise FieldError("model", cause, code="unsupported_parameter")
    return read_loras(model, None, pool, workers)


def _part_ids(rid: object) -> list[str]:
    if rid is None or isinstance(rid, str):
        return []
    # The router puts its own ids in place of these, so the worker cannot refuse them.
    if not isinstance(rid, list) or not all(isinstance(one, str) for one in rid):
        raise FieldError("rid", "must be a string, or a list of strings")
    if len(set(rid)) < len(rid):
        raise FieldError("rid", "holds an id twice")
    return rid


def _check_what_the_router_knows(
    fields: Fields, rules: RelayRules, batch: list[Raw] | None
) -> None:
    if fields.is_on("incremental_streaming_output") and fields.is_on("stream"):
        raise FieldError(
            "incremental_streaming_output",
            "an http:// worker streams as it was started; give it --incremental-streaming-output",
            code="unsupported_parameter",
        )
    start = fields["routed_experts_start_len"]
    # Newer engines give -1 a meaning, so that one is theirs to judge.
    if fields.is_on("return_routed_experts") and isinstance(start, int) and start not in (0, -1):
        prompts = [bytes(prompt) for prompt in batch or [fields.raw.get(rules.ids_field, Raw())]]
        # The engine expands a placeholder for each image into many tokens.
        known = not rules.has_media(fields) and all(prompt.startswith(b"[") for prompt in prompts)
        check_experts_start(start, min(p.count(b",") + 1 for p in prompts) if known else None)


def _respell(payload: Payload, rules: RelayRules) -> tuple[bytes, Fields]:
    """The body and its fields, with those that the engines spell differently in their terms."""
    fields = payload.fields()
    changes = rules.schema.for_http_worker(fields.__getitem__)
    has_null = _NULL in fields.raw.values()
    unset = [name for name in _NEVER_NULL if fields.raw.get(name) == _NULL] if has_null else ()
    if not changes and not unset:
        return payload.json(), fields
    raw = {name: old for name, old in fields.raw.items() if name not in unset}
    raw |= {name: Raw(encode(value)) for name, value in changes.items()}
    return encode(raw), Fields(raw)


def _review_fields(fields: Fields, path: str, rules: RelayRules, pool: Pool) -> Audit:
    audit = Audit()
    if rules.needs and not all(rules.needs in w.profile.features for w in pool.workers):
        audit.need(path, rules.needs)
    elif rules.generates and isinstance(fields["rid"], list):
        audit.need("rid", Feature.SGLANG_HTTP)
    known = rules.schema.ENGINE_FIELDS
    for name in fields.raw:
        if (rule := known.get(name)) and fields.is_set(name) and _asks(fields, name, rule.default):
            _review(name, rule, pool, audit)
    for parent, schema in rules.options.items():
        if isinstance(options := fields[parent], dict):
            for name, value in options.items():
                if (rule := schema.ENGINE_FIELDS.get(name)) and value:
                    _review(f"{parent}.{name}", rule, pool, audit)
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
