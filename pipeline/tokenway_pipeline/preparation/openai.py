"""Prepares chat and completions requests."""

from typing import Any

from tokenway_pipeline.engine import Constraint, LogprobOptions, RequestKind
from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.chat_constraints import settle_constraint
from tokenway_pipeline.preparation.chat_output import (
    markers_to_keep,
    plan_parsing,
    read_prompt_tail,
)
from tokenway_pipeline.preparation.extras import read_extras, read_meta_form
from tokenway_pipeline.preparation.loras import for_each_prompt
from tokenway_pipeline.preparation.prepared import (
    ChatForm,
    CompletionForm,
    OpenAIForm,
    Prepared,
    Sample,
)
from tokenway_pipeline.preparation.prompts import (
    Prompt,
    check_sample_count,
    read_prompt,
    read_prompts,
)
from tokenway_pipeline.preparation.rendering import render_chat
from tokenway_pipeline.preparation.sampling import (
    Length,
    for_sample,
    read_constraints,
    read_sampling,
    read_stops,
    to_json,
)
from tokenway_pipeline.preparation.target import Target
from tokenway_pipeline.preparation.tools import read_offer
from tokenway_pipeline.protocols.openai import ChatRequest, CompletionRequest, OpenAIRequest

_COMPLETION_MAX_TOKENS = 16
# These outputs have no place in OpenAI's own shapes.
_META_INFO_FIELDS = {
    "return_sampling_mask",
    "return_flat_raw_sampling_mask",
    "return_flat_raw_top_logprobs",
    "return_flat_raw_output_top_logprobs",
}


def prepare_chat(request: ChatRequest, target: Target, audit: Audit) -> Prepared:
    if request.top_logprobs and not request.logprobs:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    for name in ("return_token_ids", "return_prompt_token_ids") if request.stream else ():
        if getattr(request, name):
            raise FieldError(name, "comes only with a whole chat reply, so it cannot be streamed")
    model, offer = target.model, read_offer(request)
    if request.input_ids is None:
        text = render_chat(request, offer, model.chat_template, audit)
        prompt = read_prompt(text, "messages", model, add_special_tokens=False)
    else:
        prompt = read_prompt(request.input_ids, "input_ids", model)
    tail, parallel = read_prompt_tail(prompt, model), request.parallel_tool_calls
    constraints, constraint = _constraints(request), None
    if settled := settle_constraint(constraints, offer, parallel, tail, target, audit):
        field, constraint = settled
        constraints = {field: Constraint(constraint.kind, constraint.text)}
    parsing = plan_parsing(request, offer, tail, constraint, model, audit)
    logprobs = LogprobOptions(top=request.top_logprobs) if request.logprobs else None
    common = _common_form(request, "chatcmpl", target, audit)
    samples = _samples(
        request,
        common.id,
        [prompt],
        _length(request, None),
        logprobs,
        target,
        audit,
        constraints,
        kind=RequestKind.CHAT,
        require_reasoning=constraint is not None and constraint.require_reasoning,
        format_markers=markers_to_keep(parsing, model),
    )
    form = ChatForm(common, parsing)
    return Prepared(common.id, samples, request.stream, form, audit.warning_texts())


def prepare_completion(request: CompletionRequest, target: Target, audit: Audit) -> Prepared:
    if request.best_of not in (None, 1, request.n):
        audit.need("best_of", Feature.ENGINE_HTTP)
    prompts = read_prompts(request.prompt, "prompt", target.model)
    logprobs = None
    if request.logprobs is not None:
        logprobs = LogprobOptions(prompt_start=0 if request.echo else None, top=request.logprobs)
    common = _common_form(request, "cmpl", target, audit)
    length = _length(request, _COMPLETION_MAX_TOKENS)
    samples = _samples(
        request,
        common.id,
        prompts,
        length,
        logprobs,
        target,
        audit,
        _constraints(request),
        kind=RequestKind.COMPLETION,
    )
    form = CompletionForm(common, request.echo)
    return Prepared(common.id, samples, request.stream, form, audit.warning_texts())


def _common_form(
    request: OpenAIRequest, id_prefix: str, target: Target, audit: Audit
) -> OpenAIForm:
    meta = None
    if request.return_meta_info:
        if request.stream:
            raise FieldError("return_meta_info", "comes only with a whole reply, not a stream")
        meta = read_meta_form(request, stream=False, base64=True, text=True)
    else:
        for name in sorted(_META_INFO_FIELDS & request.model_fields_set):
            if getattr(request, name):
                raise FieldError(name, "needs return_meta_info to be true")
    return OpenAIForm(
        id=request.rid or f"{id_prefix}-{new_id()}",
        model=request.model or target.model.name,
        include_usage=_includes_usage(request, audit),
        token_ids=request.return_token_ids,
        prompt_token_ids=request.return_prompt_token_ids or request.return_token_ids,
        meta=meta,
    )


def _samples(
    request: OpenAIRequest,
    reply_id: str,
    prompts: list[Prompt],
    length: Length,
    logprobs: LogprobOptions | None,
    target: Target,
    audit: Audit,
    constraints: dict[str, Constraint],
    *,
    kind: RequestKind,
    require_reasoning: bool = False,
    format_markers: tuple[str, ...] = (),
) -> list[Sample]:
    model, lengths = target.model, [len(prompt.ids) for prompt in prompts]
    check_sample_count(len(prompts) * request.n, "n")
    length.check(max(lengths), model)
    extras = read_extras(request, request, min(lengths), audit)
    seed = _best_effort_seed(request.seed, target, audit)
    sampling = read_sampling(
        request,
        length,
        constraints,
        model,
        audit,
        kind=kind,
        require_reasoning=require_reasoning,
        seed=seed,
    )
    stops = read_stops(request, model, format_markers)
    loras = for_each_prompt(target.loras, len(prompts))
    return [
        Sample(
            id=reply_id,
            index=prompt_index * request.n + index,
            prompt_index=prompt_index,
            pool=target.pool,
            model=model,
            routing_key=target.routing_key,
            prompt_ids=prompt.ids,
            prompt_text=prompt.text,
            sampling=for_sample(sampling, index),
            stops=stops,
            logprobs=logprobs,
            extras=extras,
            stream_interval=None,
            needs=audit.needs,
            lora=loras[prompt_index],
        )
        for prompt_index, prompt in enumerate(prompts)
        for index in range(request.n)
    ]


def _best_effort_seed(seed: int | None, target: Target, audit: Audit) -> int | None:
    if seed is None:
        return None
    if target.pool.can_serve([Feature.SEED, *audit.needs.values()], relays=False, healthy=True):
        audit.need("seed", Feature.SEED)
        return seed
    audit.warn("seed", "ignored, since the worker takes no seed")
    return None


def _length(request: OpenAIRequest, default: int | None) -> Length:
    most, field = request.max_completion_tokens, "max_completion_tokens"
    if most is None:
        most, field = request.max_tokens, "max_tokens"
    return Length(
        most=default if most is None else most,
        most_field=field,
        least=request.min_tokens,
        least_field="min_tokens",
        most_is_default=most is None,
    )


def _includes_usage(request: OpenAIRequest, audit: Audit) -> bool:
    if request.stream_options is None:
        return False
    audit.review_extras(request.stream_options, "stream_options.")
    return request.stream_options.include_usage


def _constraints(request: OpenAIRequest) -> dict[str, Constraint]:
    constraints = read_constraints(request)
    if request.response_format and (constraint := _response_constraint(request.response_format)):
        constraints["response_format"] = constraint
    return constraints


def _response_constraint(response_format: dict[str, Any]) -> Constraint | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Constraint("json_schema", '{"type":"object"}')
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return Constraint("json_schema", to_json(schema))
        case {"type": "json_schema"}:
            raise FieldError("response_format.json_schema.schema", "must be a JSON object")
        case {"type": "structural_tag"}:
            return Constraint("structural_tag", to_json(response_format))
    raise FieldError(
        "response_format.type", "must be text, json_object, json_schema or structural_tag"
    )
