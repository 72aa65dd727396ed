"""Prepares a request for an HTTP worker. It is read only as far as routing and checking need."""

from collections.abc import Mapping

from msgspec import Raw

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.preparation.dialects import review_dialect
from tokenway_pipeline.preparation.extras import check_experts_start
from tokenway_pipeline.preparation.fields import Fields
from tokenway_pipeline.preparation.loras import Loras, lora_in_model, read_loras
from tokenway_pipeline.preparation.prepared import (
    ROUTING_KEY_HEADER,
    Prepared,
    Relay,
    Request,
    Route,
)
from tokenway_pipeline.preparation.prompts import check_sample_count

_PROMPT_FIELDS = {Route.GENERATE: ("text", "input_ids"), Route.COMPLETIONS: ("prompt",)}
_MEDIA_FIELDS = ("image_data", "video_data", "audio_data")
_TOKEN_ROUTES = (Route.TOKENIZE, Route.DETOKENIZE, Route.COUNT_TOKENS)


def prepare_relay(request: Request, body: bytes, raw: Mapping[str, Raw], pool: Pool) -> Prepared:
    fields, route = Fields(raw), request.route
    batch = next(filter(None, map(fields.items_of, _PROMPT_FIELDS.get(route, ()))), None)
    rid = fields["rid"] if route.generates else None
    part_ids = _part_ids(rid)
    named = isinstance(rid, str) and rid != ""
    audit = review_dialect(fields, route, pool)
    needs = audit.needs
    prompts, count = len(batch or [None]), _sample_count(fields, route, batch)
    if not route.generates:
        needs.setdefault(route.value, Feature.SINGLE_HTTP)
    else:
        _check_what_the_router_knows(fields, route, batch)
        if fields.is_on("return_outputs_via_store"):
            needs["return_outputs_via_store"] = Feature.OUTPUT_STORE
        # The engine gives all of a prompt's samples one bootstrap room, and older ones then hang.
        if count > prompts:
            needs["n"] = Feature.SINGLE_HTTP
    loras = _read_loras(fields, route, pool)
    if len(set(loras)) > 1:
        needs["lora_path"] = Feature.LORA_PATH
    start = fields["routed_experts_start_len"]
    stream = fields["stream"] is True
    outputs = _asked_outputs(fields, route) if route.generates else frozenset()
    options = fields["stream_options"]
    shows_usage = route is Route.GENERATE or (
        isinstance(options, dict) and options.get("include_usage")
    )
    relay = Relay(
        id=str(rid) if named else new_id(),
        id_is_unused=not named,
        part_ids=part_ids,
        pool=pool,
        route=route,
        body=body,
        fields=raw,
        headers=request.headers,
        routing_key=request.headers.get(ROUTING_KEY_HEADER) or None,
        names_a_rank=fields.is_set("routed_dp_rank") or fields.is_set("data_parallel_rank"),
        is_batch=batch is not None,
        prompts=prompts,
        count=count,
        outputs=outputs,
        experts_start=start if isinstance(start, int) else 0,
        wants_prompt_logprobs=_wants_prompt_logprobs(fields, route),
        adds_usage_on_a_pair=stream and "routed_experts" in outputs and not shows_usage,
        needs=needs,
        loras=loras,
    )
    return Prepared(relay.id, [relay], stream, None, audit.warning_texts())


def _read_loras(fields: Fields, route: Route, pool: Pool) -> Loras:
    model = fields["model"]
    if route.generates or route in (Route.EMBEDDINGS, Route.ENCODE):
        return read_loras(model, fields["lora_path"], pool, relays=True)
    # vLLM reads an adapter's name on every route.
    guesses = any(w.profile.model_names and w.profile.loras is not None for w in pool.workers)
    if route in _TOKEN_ROUTES or not lora_in_model(model, pool, guesses=guesses):
        return ()
    if route is not Route.MESSAGES and pool.can_serve([Feature.LORA_PATH], relays=True):
        cause = f"SGLang takes no LoRA adapter on {route.value}"
        raise FieldError("model", cause, code="unsupported_parameter")
    return read_loras(model, None, pool, relays=True)


def _part_ids(rid: object) -> list[str]:
    if rid is None or isinstance(rid, str):
        return []
    # The router puts its own ids in place of these, so the worker cannot refuse them.
    if not isinstance(rid, list) or not all(isinstance(one, str) for one in rid):
        raise FieldError("rid", "must be a string, or a list of strings")
    if len(set(rid)) < len(rid):
        raise FieldError("rid", "holds an id twice")
    return rid


def _sample_count(fields: Fields, route: Route, batch: list[Raw] | None) -> int:
    params = fields["sampling_params"] if route is Route.GENERATE else {"n": fields["n"]}
    params = params[0] if isinstance(params, list) and params else params
    n = params.get("n") if isinstance(params, dict) else None
    count = len(batch or [None]) * (n if isinstance(n, int) and n > 0 else 1)
    check_sample_count(count, "n")
    return count


def _check_what_the_router_knows(fields: Fields, route: Route, batch: list[Raw] | None) -> None:
    if fields.is_on("incremental_streaming_output") and fields.is_on("stream"):
        raise FieldError(
            "incremental_streaming_output",
            "an http:// worker streams as it was started; give it --incremental-streaming-output",
            code="unsupported_parameter",
        )
    start = fields["routed_experts_start_len"]
    # Newer engines give -1 a meaning, so that one is theirs to judge.
    if fields.is_on("return_routed_experts") and isinstance(start, int) and start not in (0, -1):
        ids = fields.raw.get("prompt" if route is Route.COMPLETIONS else "input_ids", Raw())
        prompts = [bytes(prompt) for prompt in batch or [ids]]
        # The engine expands a placeholder for each image into many tokens.
        has_media = any(map(fields.is_set, _MEDIA_FIELDS)) or (
            route is Route.CHAT and b'_url"' in bytes(fields.raw.get("messages", b""))
        )
        known = not has_media and all(prompt.startswith(b"[") for prompt in prompts)
        check_experts_start(start, min(p.count(b",") + 1 for p in prompts) if known else None)


def _asked_outputs(fields: Fields, route: Route) -> frozenset[str]:
    """Each as the start of its key, since the flat forms add a suffix."""
    on = {name for name in fields.raw if name.startswith("return_") and fields.is_on(name)}
    keys = {
        "return_routed_experts": "routed_experts",
        "return_indexer_topk": "indexer_topk",
        "return_hidden_states": "hidden_states",
        "return_sampling_mask": "output_token_sampling_mask",
        "return_prompt_token_ids": "prompt_token_ids",
    }
    if route is Route.GENERATE:
        keys["return_logprob"] = "output_token_logprobs"
    else:
        keys["return_meta_info"] = "meta_info"
        keys["return_token_ids"] = "response_token_ids" if route is Route.CHAT else "token_ids"
    outputs = {key for name, key in keys.items() if name in on}
    if "return_outputs_via_store" in on and outputs & {"routed_experts", "indexer_topk"}:
        outputs.add("output_store_ref")
    if "output_token_logprobs" in outputs:
        also = {
            "output_top_logprobs": fields.is_on("top_logprobs_num"),
            "output_token_ids_logprobs": bool(fields["token_ids_logprob"]),
            "input_token_logprobs": _wants_prompt_logprobs(fields, route),
        }
        outputs.update(key for key, is_asked in also.items() if is_asked)
    elif route is not Route.GENERATE and fields.is_on("logprobs"):
        outputs.add("logprobs")
    return frozenset(outputs)


def _wants_prompt_logprobs(fields: Fields, route: Route) -> bool:
    if route is Route.COMPLETIONS:
        return fields.is_on("echo") and fields.is_set("logprobs")
    if route is not Route.GENERATE or not fields.is_on("return_logprob"):
        return False
    start = fields["logprob_start_len"]
    return any(
        isinstance(s, int) and s >= 0 for s in (start if isinstance(start, list) else [start])
    )
