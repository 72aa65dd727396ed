"""What OpenAI's chat and completions requests share: their sampling, and their constraints."""

import re
from collections.abc import Sequence
from typing import Any

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import to_json
from tokenway_pipeline.dialects.openai.schemas import (
    GUIDED_FIELDS,
    OpenAIRequest,
)
from tokenway_pipeline.ports.engine import Constraint, LogprobOptions, RequestKind
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.generation import (
    ChatPrompt,
    Generation,
    Length,
    RawPrompt,
    SampleOptions,
)
from tokenway_pipeline.preparation.prompts import check_sample_count
from tokenway_pipeline.preparation.sampling import read_constraints

_VLLM_CONSTRAINT_FIELDS = frozenset({"structured_outputs", *GUIDED_FIELDS})
_ANY_OBJECT = Constraint("json_schema", '{"type":"object"}')
# `re.escape` also escapes spaces and more, which not every grammar backend takes.
_REGEX_SYNTAX = re.compile(r"[\\.^$*+?()\[\]{}|]")


# These outputs have no place in OpenAI's own shapes.
_META_INFO_FIELDS = (
    "return_flat_raw_output_top_logprobs",
    "return_flat_raw_sampling_mask",
    "return_flat_raw_top_logprobs",
    "return_sampling_mask",
)


def read_generation(
    request: OpenAIRequest,
    prompts: Sequence[RawPrompt | ChatPrompt],
    logprobs: LogprobOptions | None,
    audit: Audit,
    *,
    kind: RequestKind,
    id_prefix: str,
    default_length: int | None = None,
) -> Generation:
    if request.return_meta_info and request.stream:
        raise FieldError("return_meta_info", "comes only with a whole reply, not a stream")
    given = request.model_fields_set
    for name in _META_INFO_FIELDS:
        if name in given and getattr(request, name) and not request.return_meta_info:
            raise FieldError(name, "needs return_meta_info to be true")
    if request.stream_options is not None:
        audit.review_extras(request.stream_options, "stream_options.")
    check_sample_count(len(prompts) * request.n, "n")
    options = SampleOptions(
        request,
        _length(request, default_length),
        _constraints(request, audit),
        logprobs,
        seed=request.seed,
        seed_is_optional=True,
        keep_stop=request.include_stop_str_in_output,
    )
    reply_id = request.rid or f"{id_prefix}-{new_id()}"
    each = [options] * len(prompts)
    return Generation(reply_id, prompts, each, request.stream, kind, request, cache_fields=request)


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
