"""Prepares chat and completions requests."""

import re
from typing import Any, TypeVar

from tokenway_pipeline.engine import Constraint, LogprobOptions, RequestKind
from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.audit import Audit, no_engine_reads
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
from tokenway_pipeline.protocols.openai import (
    GUIDED_FIELDS,
    ChatRequest,
    CompletionRequest,
    Conversation,
    OpenAIRequest,
    Reasoning,
    StreamOptions,
    Thinking,
)

ChatT = TypeVar("ChatT", bound=Conversation)

_COMPLETION_MAX_TOKENS = 16
_NO_STREAM_OPTIONS = StreamOptions()
_TEMPLATE_FIELDS = frozenset({"enable_thinking", "thinking", "reasoning", "verbosity", "documents"})
_VLLM_CONSTRAINT_FIELDS = frozenset({"structured_outputs", *GUIDED_FIELDS})
_ANY_OBJECT = Constraint("json_schema", '{"type":"object"}')
# `re.escape` also escapes spaces and more, which not every grammar backend takes.
_REGEX_SYNTAX = re.compile(r"[\\.^$*+?()\[\]{}|]")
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
        request = with_template_fields(request, model, audit)
        text = render_chat(request, offer, model.chat_template, audit)
        prompt = read_prompt(text, "messages", model, add_special_tokens=request.add_special_tokens)
    else:
        prompt = read_prompt(request.input_ids, "input_ids", model)
    tail, parallel = read_prompt_tail(prompt, model), request.parallel_tool_calls
    constraints, constraint = _constraints(request, audit), None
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


def with_template_fields(chat: ChatT, model: Model, audit: Audit) -> ChatT:
    """The chat with its top-level template variables among the others, which outrank them."""
    if chat.model_fields_set.isdisjoint(_TEMPLATE_FIELDS) or model.chat_template is None:
        return chat
    thinking, reasoning = chat.thinking or Thinking(), chat.reasoning or Reasoning()
    audit.review_extras(thinking, "thinking.")
    audit.review_extras(reasoning, "reasoning.")
    switches = ("enable_thinking", "thinking")
    # Each field, its value and the variables that take it. A later one outranks an earlier one.
    given: list[tuple[str, object, tuple[str, ...]]] = [
        ("reasoning", reasoning.enabled, switches),
        ("thinking", thinking.type and thinking.type != "disabled", switches),
        ("enable_thinking", chat.enable_thinking, switches),
        ("verbosity", chat.verbosity, ("verbosity",)),
        ("documents", chat.documents or None, ("documents",)),
    ]
    template = model.chat_template.for_tools if chat.tools else model.chat_template
    variables = {}
    for field, value, names in given:
        if value is None:
            continue
        if read := [name for name in names if name in template.variables]:
            variables.update(dict.fromkeys(read, value))
        elif value != "medium":
            audit.warn(field, "ignored, since the chat template does not read it")
    changes = {
        "chat_template_kwargs": variables | chat.chat_template_kwargs,
        "reasoning_effort": thinking.effort or reasoning.effort or chat.reasoning_effort,
    }
    return chat.model_copy(update=changes)


def prepare_completion(request: CompletionRequest, target: Target, audit: Audit) -> Prepared:
    if request.best_of not in (None, 1, request.n):
        raise no_engine_reads("best_of")
    prompts = read_prompts(
        request.prompt, "prompt", target.model, add_special_tokens=request.add_special_tokens
    )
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
        _constraints(request, audit),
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
    options = request.stream_options or _NO_STREAM_OPTIONS
    audit.review_extras(options, "stream_options.")
    return OpenAIForm(
        id=request.rid or f"{id_prefix}-{new_id()}",
        model=request.model or target.model.name,
        include_usage=options.include_usage,
        usage_in_each_event=options.continuous_usage_stats,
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
    stops = read_stops(request, model, format_markers, keep_stop=request.include_stop_str_in_output)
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


def _constraints(request: OpenAIRequest, audit: Audit) -> dict[str, Constraint]:
    constraints = read_constraints(request)
    if request.response_format and (constraint := _response_constraint(request.response_format)):
        constraints["response_format"] = constraint
    if not request.model_fields_set.isdisjoint(_VLLM_CONSTRAINT_FIELDS):
        constraints |= _vllm_constraints(request, audit)
    return constraints


def _vllm_constraints(request: OpenAIRequest, audit: Audit) -> dict[str, Constraint]:
    given = {field: (key, getattr(request, field)) for field, key in GUIDED_FIELDS.items()}
    if outputs := request.structured_outputs:
        audit.review_extras(outputs, "structured_outputs.")
        for key, value in outputs.model_dump(by_alias=True).items():
            given[f"structured_outputs.{key}"] = (key, value)
    return {
        field: constraint
        for field, (key, value) in given.items()
        if value not in (None, "", False) and (constraint := _vllm_constraint(key, value))
    }


def _vllm_constraint(key: str, value: Any) -> Constraint | None:
    match key:
        case "json":
            return Constraint("json_schema", value if isinstance(value, str) else to_json(value))
        case "json_object":
            return _ANY_OBJECT
        case "choice":
            choices = (_REGEX_SYNTAX.sub(r"\\\g<0>", choice) for choice in value)
            return Constraint("regex", f"({'|'.join(choices)})")
        case "grammar":
            return Constraint("ebnf", value)
        case "regex":
            return Constraint("regex", value)
        case "structural_tag":
            return Constraint("structural_tag", value)
    return None


def _response_constraint(response_format: dict[str, Any]) -> Constraint | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return _ANY_OBJECT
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
