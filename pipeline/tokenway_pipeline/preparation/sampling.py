"""Reads the client's sampling parameters. Building adds the chosen worker's defaults."""

from typing import Any, TypeVar

from tokenway_pipeline.base import limits
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.json import to_json
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.ports.engine import Constraint, ConstraintKind, RequestKind, Sampling
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.generation import SampleOptions
from tokenway_pipeline.preparation.prepared import Stops
from tokenway_pipeline.preparation.prompts import check_ids
from tokenway_pipeline.preparation.schemas import SamplingFields

_CONSTRAINT_FIELDS: tuple[ConstraintKind, ...] = ("json_schema", "regex", "ebnf", "structural_tag")
_NUMBERS = frozenset(
    {"temperature", "top_p", "top_k", "min_p"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
)
# The wire holds 32-bit floats, and a value that rounded to zero would read as unset.
_SMALLEST_FACTOR = 1e-30
_MAX_PARAMS_DEPTH = 16
_SEED_STRIDE = 0x9E3779B97F4A7C15  # SGLang's, so that a sample has one seed on either protocol

T = TypeVar("T")


def read_sampling(
    options: SampleOptions, kind: RequestKind | None, model: Model, audit: Audit
) -> Sampling:
    fields, length, prefix = options.sampling, options.length, options.field_prefix
    from_client = fields.model_fields_set & _NUMBERS
    given = {name: getattr(fields, name) for name in from_client}
    if given.get("top_p") == 0:  # The engines refuse it. It leaves only the likeliest token.
        given |= {"top_p": 1.0, "top_k": 1}
        from_client.add("top_k")
    elif given.get("top_k") == 0:
        given["top_k"] = -1
    for name in "top_p", "repetition_penalty":
        if name in given:
            given[name] = max(given[name], _SMALLEST_FACTOR)
    if length.least:
        audit.need(length.least_field, Feature.MIN_TOKENS)
    if params := fields.custom_params:
        given["custom_params"] = _read_params(params, prefix + "custom_params", audit)
    if ids := fields.stop_token_ids:
        check_ids(ids, prefix + "stop_token_ids", model)
        given["stop_token_ids"] = _without_many_repeats(ids, model)
    if biases := fields.logit_bias:
        given["logit_bias"] = _read_logit_bias(biases, prefix + "logit_bias", model)
    if options.constraints:
        given["constraint"] = _only_constraint(options.constraints, audit)
    return Sampling(
        max_new_tokens=length.most,
        min_new_tokens=length.least,
        ignore_eos=fields.ignore_eos,
        require_reasoning=options.require_reasoning,
        seed=options.seed,
        from_client=from_client,
        kind=kind,
        **given,
    )


def for_sample(sampling: Sampling, index: int) -> Sampling:
    """The parameters of one of a prompt's `n` samples. With one seed they would be `n` copies."""
    if sampling.seed is None or not index:
        return sampling
    return replace(sampling, seed=(sampling.seed + index * _SEED_STRIDE + 2**63) % 2**64 - 2**63)


def read_stops(options: SampleOptions, model: Model, format_markers: tuple[str, ...] = ()) -> Stops:
    fields = options.sampling
    token_ids = frozenset() if fields.ignore_eos else model.eos_ids
    return Stops(
        # An empty string would match before the first token. Clients send it for "none".
        strings=tuple(filter(None, fields.stop or ())),
        token_ids=token_ids.union(fields.stop_token_ids) if fields.stop_token_ids else token_ids,
        keep_stop=options.keep_stop or fields.no_stop_trim,
        skip_special_tokens=fields.skip_special_tokens,
        format_markers=format_markers,
    )


def read_constraints(fields: SamplingFields, prefix: str = "") -> dict[str, Constraint]:
    """By the field that sets each."""
    if fields.model_fields_set.isdisjoint(_CONSTRAINT_FIELDS):
        return {}
    return {
        prefix + kind: Constraint(kind, given if isinstance(given, str) else to_json(given))
        for kind in _CONSTRAINT_FIELDS
        if (given := getattr(fields, kind)) not in (None, "")
    }


def only_constraint_field(constraints: dict[str, Constraint]) -> str | None:
    first, *others = constraints or [""]
    if others:
        raise FieldError(first, f"cannot be combined with {' or '.join(others)}")
    return first or None


def _only_constraint(constraints: dict[str, Constraint], audit: Audit) -> Constraint | None:
    if (field := only_constraint_field(constraints)) is None:
        return None
    audit.need(field, Feature.CONSTRAINT)
    return constraints[field]


def _without_many_repeats(ids: list[int], model: Model) -> list[int]:
    return ids if len(ids) <= model.vocab_size else sorted(set(ids))


def _read_params(params: dict[str, Any], field: str, audit: Audit) -> dict[str, Any]:
    audit.need(field, Feature.SGLANG)
    if _count_values(params) > limits.MAX_CUSTOM_VALUES:
        raise FieldError(field, f"holds over {limits.MAX_CUSTOM_VALUES} values")
    return _checked_params(params, field)


def _count_values(value: object) -> int:
    if isinstance(value, dict | list):
        return 1 + sum(map(_count_values, value.values() if isinstance(value, dict) else value))
    return 1


def _checked_params(value: T, field: str, depth: int = 0) -> T:
    """They travel as a protobuf Struct, whose numbers are doubles and whose nesting is bounded."""
    if isinstance(value, int) and abs(value) > 2**53:
        raise FieldError(field, "holds an integer that a double cannot carry exactly")
    if isinstance(value, dict | list):
        if depth > _MAX_PARAMS_DEPTH:
            raise FieldError(field, f"is nested more than {_MAX_PARAMS_DEPTH} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _checked_params(item, field, depth + 1)
    return value


def _read_logit_bias(given: dict[str, float], field: str, model: Model) -> dict[str, float]:
    biases = {}
    for key, bias in given.items():
        if not (key.isascii() and key.strip().isdecimal() and len(key) < 20):
            raise FieldError(field, f"its keys must be token ids, not {key[:40]!r}")
        biases[int(key)] = bias
    check_ids(list(biases), field, model)
    return {str(token_id): bias for token_id, bias in biases.items()}
