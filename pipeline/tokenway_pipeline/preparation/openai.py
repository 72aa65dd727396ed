"""Prepares chat and completions requests."""

from typing import Any

from tokenway_pipeline.engine import Constraint, LogprobOptions
from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.messages import render_chat
from tokenway_pipeline.preparation.prepared import ChatForm, CompletionForm, Prepared, Sample
from tokenway_pipeline.preparation.prompts import (
    Prompt,
    check_sample_count,
    read_prompt,
    read_prompts,
)
from tokenway_pipeline.preparation.sampling import (
    Length,
    read_constraints,
    read_sampling,
    read_stops,
    to_json,
)
from tokenway_pipeline.protocols.openai import ChatRequest, CompletionRequest, OpenAIRequest

_COMPLETION_MAX_TOKENS = 16


def prepare_chat(request: ChatRequest, pool: Pool, audit: Audit) -> Prepared:
    if request.top_logprobs and not request.logprobs:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    text = render_chat(request, pool.model, audit)
    prompt = read_prompt(text, "messages", pool.model, add_special_tokens=False)
    logprobs = LogprobOptions(top=request.top_logprobs) if request.logprobs else None
    form = ChatForm(
        id=request.rid or f"chatcmpl-{new_id()}",
        model=request.model or pool.model.name,
        include_usage=_includes_usage(request, audit),
    )
    samples = _samples(request, form.id, [prompt], _length(request, None), logprobs, pool, audit)
    return Prepared(samples, request.stream, form, audit.warning_texts())


def prepare_completion(request: CompletionRequest, pool: Pool, audit: Audit) -> Prepared:
    if request.best_of not in (None, 1, request.n):
        audit.need("best_of", Feature.ENGINE_HTTP)
    prompts = read_prompts(request.prompt, "prompt", pool.model)
    logprobs = None
    if request.logprobs is not None:
        logprobs = LogprobOptions(prompt_start=0 if request.echo else None, top=request.logprobs)
    form = CompletionForm(
        id=request.rid or f"cmpl-{new_id()}",
        model=request.model or pool.model.name,
        include_usage=_includes_usage(request, audit),
        echo=request.echo,
    )
    length = _length(request, _COMPLETION_MAX_TOKENS)
    samples = _samples(request, form.id, prompts, length, logprobs, pool, audit)
    return Prepared(samples, request.stream, form, audit.warning_texts())


def _samples(
    request: OpenAIRequest,
    reply_id: str,
    prompts: list[Prompt],
    length: Length,
    logprobs: LogprobOptions | None,
    pool: Pool,
    audit: Audit,
) -> list[Sample]:
    check_sample_count(len(prompts) * request.n, "n")
    length.check(max(len(prompt.ids) for prompt in prompts), pool.model)
    if request.seed is not None:
        audit.warn("seed", "ignored, since the worker takes no seed")
    constraints = read_constraints(request)
    if constraint := _response_constraint(request.response_format):
        constraints["response_format"] = constraint
    sampling = read_sampling(request, length, constraints, pool.model, audit)
    stops = read_stops(request, pool.model)
    return [
        Sample(
            id=reply_id,
            index=prompt_index * request.n + index,
            prompt_index=prompt_index,
            pool=pool,
            prompt_ids=prompt.ids,
            prompt_text=prompt.text,
            sampling=sampling,
            stops=stops,
            logprobs=logprobs,
            stream_interval=None,
            needs=audit.needs,
        )
        for prompt_index, prompt in enumerate(prompts)
        for index in range(request.n)
    ]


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


def _response_constraint(response_format: dict[str, Any] | None) -> Constraint | None:
    match response_format or {"type": "text"}:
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
