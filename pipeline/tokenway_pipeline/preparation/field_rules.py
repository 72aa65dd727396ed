"""Which HTTP servers read a field, for the fields that not all of them do.

`scripts/check_fields.py` compares the bodies' tables with the engines' and OpenAI's own source.
"""

from collections.abc import Mapping
from typing import Any

from tokenway_pipeline.base.records import Record
from tokenway_pipeline.fleet.features import Feature


class Rule(Record):
    needs: Feature | None  # of an HTTP worker; None where neither SGLang nor vLLM reads the field
    default: Any = None  # the value that asks for nothing
    is_hint: bool = False  # whether a worker that does not read it may serve, with a warning


Rules = Mapping[str, Rule]


def _rules(needs: Feature | None, names: tuple[str, ...], defaults: Mapping[str, Any]) -> Rules:
    return {name: Rule(needs, defaults.get(name)) for name in (*names, *defaults)}


def sglang(*names: str, **defaults: Any) -> Rules:
    return _rules(Feature.SGLANG_HTTP, names, defaults)


def vllm(*names: str, **defaults: Any) -> Rules:
    return _rules(Feature.VLLM_HTTP, names, defaults)


def both_engines(*names: str, **defaults: Any) -> Rules:
    return _rules(Feature.SGLANG_OR_VLLM_HTTP, names, defaults)


def no_engine(*names: str, **defaults: Any) -> Rules:
    return _rules(None, names, defaults)


def rewritten(*names: str) -> Rules:
    """The router puts these in the terms of whichever worker gets the body."""
    return _rules(Feature.ENGINE_HTTP, names, {})


# On all three routes that generate.
SGLANG_FIELDS = sglang(
    "session_params",
    "custom_logit_processor",
    "watermark",
    "extra_key",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "routed_dp_rank",
    "data_parallel_rank",
    "disagg_prefill_dp_rank",
    "images_config",
    "video_config",
    "max_dynamic_patch",
    "min_dynamic_patch",
    use_audio_in_video=False,
)
# Each with the value that asks for nothing.
VLLM_SAMPLING: Mapping[str, Any] = {
    "structured_outputs": None,
    "guided_json": None,
    "guided_regex": None,
    "guided_choice": None,
    "guided_grammar": None,
    "allowed_token_ids": None,
    "bad_words": None,
    "include_stop_str_in_output": False,
    "prompt_logprobs": None,
    "logprob_token_ids": None,
    "use_beam_search": False,
    "length_penalty": 1,
    "repetition_detection": None,
    "thinking_token_budget": None,
    "truncate_prompt_tokens": None,
    "truncation_side": None,
    "watermarking": False,
}
