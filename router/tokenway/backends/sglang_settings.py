"""Makes sense of the settings that an SGLang server reports, over either protocol."""

import json
from collections.abc import Mapping
from typing import Any

from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Role

# The engine's longest prompt is this much shorter than its context.
PROMPT_MARGIN = 6
# The numbers that SGLang takes from a model's generation_config.json.
MODEL_DEFAULTS = frozenset({"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})
_SAMPLING_NAMES = (*sorted(MODEL_DEFAULTS), "frequency_penalty", "presence_penalty")


def positive(value: object) -> int | None:
    """Numbers arrive as floats, and an unset one as null or zero."""
    return int(value) if isinstance(value, int | float) and 0 < value < 2**63 else None


def context_length(
    server_args: Mapping[str, Any], max_prompt: int | None, reported: int | None
) -> int | None:
    """Each figure is an upper bound. `reported` can be the size of the KV pool."""
    implied = max_prompt and max_prompt + PROMPT_MARGIN
    return min(
        filter(None, [positive(server_args.get("context_length")), implied, reported]), default=None
    )


def cache_tokens(server_args: Mapping[str, Any]) -> int | None:
    """What the scheduler has allocated, or else the operator's limit on that."""
    allocated = positive(server_args.get("max_total_num_tokens"))
    return allocated or positive(server_args.get("max_total_tokens"))


def dp_ranks(server_args: Mapping[str, Any]) -> int:
    """The ranks behind one port. Under DP attention, `dp_size` is 1 and `attn_dp_size` counts."""
    if server_args.get("frontend") == "rust":  # Each of its ports refuses every rank but its own.
        return 1
    replicas = positive(server_args.get("dp_size")) or 1
    return replicas * (positive(server_args.get("attn_dp_size")) or 1)


def role(server_args: Mapping[str, Any]) -> Role:
    mode = server_args.get("disaggregation_mode")
    return Role(mode) if mode in ("prefill", "decode") else Role.REGULAR


def takes_loras(server_args: Mapping[str, Any]) -> bool:
    """--lora-paths turns LoRA on, unless it was turned off in so many words."""
    enabled = server_args.get("enable_lora")
    return bool(server_args.get("lora_paths") if enabled is None else enabled)


def grammar_features(server_args: Mapping[str, Any]) -> set[Feature]:
    backend = server_args.get("grammar_backend") or "xgrammar"
    defers = server_args.get("constrained_decoding_start") == "after_reasoning"
    has = {
        Feature.XGRAMMAR: backend == "xgrammar",
        Feature.LLGUIDANCE: backend == "llguidance",
        Feature.DEFERRED_GRAMMAR: defers,
    }
    return {feature for feature in has if has[feature]}


def sampling_values(given: Mapping[str, Any]) -> dict[str, float]:
    values = {n: given[n] for n in _SAMPLING_NAMES if isinstance(given.get(n), int | float)}
    if "top_k" in values:  # In a model's files, 0 is no limit.
        values["top_k"] = positive(values["top_k"]) or -1
    return values


def sampling_defaults(text: str) -> dict[str, float]:
    try:
        return sampling_values(json.loads(text))
    except (ValueError, AttributeError):  # It is empty where the model has none.
        return {}
