"""Makes sense of the settings that an SGLang server reports, over any protocol."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from tokenway.backends.adapter import positive
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.fleet.features import Feature

# The engine's longest prompt is this much shorter than its context.
PROMPT_MARGIN = 6
# The numbers that SGLang takes from a model's generation_config.json.
MODEL_DEFAULTS = frozenset({"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})

# How the servicer writes an entry of --lora-paths that the engine has already parsed.
_PARSED = re.compile(r"LoRARef\(lora_id=(\w+), lora_name=(.*?), lora_path=")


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


def max_running(server_args: Mapping[str, Any]) -> int | None:
    """For each rank: what the scheduler has settled on, or else the operator's limit."""
    match server_args.get("internal_states"):
        case [{"effective_max_running_requests_per_dp": settled}, *_]:
            return positive(settled)
    limit = positive(server_args.get("max_running_requests"))
    return limit and max(1, limit // (positive(server_args.get("attn_dp_size")) or 1))


def priority_features(server_args: Mapping[str, Any]) -> set[Feature]:
    return {Feature.PRIORITY} if server_args.get("enable_priority_scheduling") else set()


def highest_priority_first(server_args: Mapping[str, Any]) -> bool:
    return not server_args.get("schedule_low_priority_values_first")


def role(server_args: Mapping[str, Any]) -> Role:
    mode = server_args.get("disaggregation_mode")
    return Role(mode) if mode in ("prefill", "decode") else Role.REGULAR


def takes_stops(server_args: Mapping[str, Any]) -> bool:
    """Without a tokenizer, an older scheduler dies of a stop string. So silence means no."""
    return server_args.get("skip_tokenizer_init") is False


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


def launch_id(name: str, path: str) -> str:
    """The id that SGLang gives an adapter of --lora-paths."""
    return uuid5(NAMESPACE_URL, f"{name}\0{path}").hex


def name_and_path(entry: str) -> tuple[str, str]:
    """An entry of --lora-paths is `name=path`, or a path that is also the name."""
    name, has_name, path = entry.partition("=")
    return name, path if has_name else name


def launched_loras(lora_paths: object) -> dict[str, str]:
    """The ids by name, from each form in which a server reports its --lora-paths.

    A request's `lora_id` goes straight to the scheduler, which knows adapters by id alone.
    """
    entries: Iterable[object] = lora_paths if isinstance(lora_paths, list) else ()
    ids = {}
    for entry in entries:
        match entry:
            case {"lora_name": str(name), "lora_id": str(given)}:
                ids[name] = given
            case {"lora_name": str(name), "lora_path": str(path)}:
                ids[name] = launch_id(name, path)
            case str() if parsed := _PARSED.match(entry):
                ids[parsed[2]] = parsed[1]
            case str():
                name, path = name_and_path(entry)
                ids[name] = launch_id(name, path)
    return ids
