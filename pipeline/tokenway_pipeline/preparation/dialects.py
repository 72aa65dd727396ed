"""Keeps a relayed request from an OpenAI-style worker that would drop one of its fields."""

from collections.abc import Mapping
from typing import Any

from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.preparation.audit import Audit, is_default
from tokenway_pipeline.preparation.fields import Fields
from tokenway_pipeline.preparation.prepared import Route
from tokenway_pipeline.protocols.common import SHARED_ENGINE_FIELDS, TrainerFields

_SGLANG_ROUTES = frozenset({Route.GENERATE, Route.ENCODE, Route.TOKENIZE, Route.DETOKENIZE})
# Each with the value that asks for nothing.
_VLLM_TOO: Mapping[str, Any] = {
    "min_tokens": 0,
    "stop_token_ids": None,
    "repetition_penalty": 1,
    "skip_special_tokens": True,
    "cache_salt": None,
    "mm_processor_kwargs": None,
    "return_token_ids": False,
}
_SGLANG_ONLY: Mapping[str, Any] = {
    **{name: None for name in SHARED_ENGINE_FIELDS if name not in _VLLM_TOO},
    **dict.fromkeys(TrainerFields.model_fields, False),
    **dict.fromkeys(["input_ids", "custom_params", "stop_regex"]),
    **dict.fromkeys(["json_schema", "regex", "ebnf", "structural_tag"]),
    **dict.fromkeys(["no_stop_trim", "return_meta_info"], False),
    **dict.fromkeys(["return_cached_tokens_details", "return_spec_tokens_details"], False),
    **dict.fromkeys(["return_input_ids_in_sglext", "return_output_ids_in_sglext"], False),
    **dict.fromkeys(["separate_reasoning", "stream_reasoning"], True),
}


def review_dialect(fields: Fields, route: Route, pool: Pool) -> Audit:
    audit = Audit()
    if not any(worker.profile.model_names for worker in pool.workers):
        return audit
    if route in _SGLANG_ROUTES:
        audit.need(route.value, Feature.SGLANG_HTTP)
    elif route.generates:
        if isinstance(fields["rid"], list):
            audit.need("rid", Feature.SGLANG_HTTP)
        for name in _given(fields, _SGLANG_ONLY):
            audit.need(name, Feature.SGLANG_HTTP)
        for name in _given(fields, _VLLM_TOO):
            if pool.can_serve([Feature.SGLANG_OR_VLLM_HTTP], relays=True):
                audit.need(name, Feature.SGLANG_OR_VLLM_HTTP)
            else:  # Some other servers take it too.
                audit.warn(name, "passed on, but the worker is not known to honour it")
    return audit


def _given(fields: Fields, defaults: Mapping[str, Any]) -> list[str]:
    """A value that is too long to be read is no default."""
    return [
        name
        for name in fields.raw
        if name in defaults and fields.is_set(name)
        if (value := fields[name]) is None or not is_default(value, defaults[name])
    ]
