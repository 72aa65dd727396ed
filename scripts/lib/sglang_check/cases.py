"""The requests. All are greedy and short, and their stops come from what the model really says."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenway_pipeline.model.tokenizer import Tokenizer

MODEL_NAME = "model"
PROMPT = "The capital of France is"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "Name three colours."}]
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_EXTENSION_FIELDS = ["return_routed_experts", "return_hidden_states", "return_sampling_mask"]
_LOGPROBS = {"return_logprob": True}


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: dict[str, Any]
    is_aborted: bool = False
    is_sampled: bool = False
    """Its reply is chance, so only the scheduler's settings are compared."""
    is_only_relayed: bool = False
    door_method: str | None = None
    """The call of the router's gRPC door that takes `body`, in place of `path`."""

    def applies_to(self, run: str) -> bool:
        return not self.is_only_relayed or run in ("http", "engine-http-port")

    def field_to_refuse(self, run: str) -> str | None:
        """A field that the workers of this run cannot honour, so that the router must name it."""
        lacks = {
            "grpc": _EXTENSION_FIELDS,
            "grpc-pair": _EXTENSION_FIELDS,
            "grpc-v1": _EXTENSION_FIELDS,
            "grpc-v1-pair": _EXTENSION_FIELDS,
            "extended-pair": ["return_hidden_states"],
            "http-pair": ["n"],
        }
        given = self.body | self.body.get("sampling_params", {})
        return next((field for field in lacks.get(run, ()) if field in given), None)


def generate(params: dict[str, Any] | None = None, **fields: Any) -> dict[str, Any]:
    sampling = {"temperature": 0, "max_new_tokens": 6, **(params or {})}
    prompt = {} if "input_ids" in fields else {"text": PROMPT}
    return {**prompt, "sampling_params": sampling, **fields}


def all_cases(said: list[int], tokenizer: Tokenizer, has_experts: bool) -> Iterator[Case]:
    """`said` is the model's continuation of `PROMPT`."""
    # It starts inside one token and ends inside the next.
    third, fourth = (tokenizer.decode([token], skip_special_tokens=False) for token in said[2:4])
    stop = third[-1:] + fourth[:2]
    eos = {str(min(tokenizer.eos_ids)): 100}
    for group, path, bodies in (
        ("generate", "/generate", _generate_bodies(said, stop, eos, tokenizer)),
        ("completions", COMPLETIONS, _completion_bodies(said, stop)),
        ("chat", CHAT, _chat_bodies(eos)),
        ("rl", "/generate", _rl_bodies(stop, has_experts)),
    ):
        for name, body in bodies.items():
            usage = {} if path == "/generate" else {"stream_options": {"include_usage": True}}
            yield Case(f"{group}/{name}", path, body)
            yield Case(f"{group}/{name} streamed", path, body | {"stream": True} | usage)
    # The engine does not stream these.
    with_ids = {"messages": MESSAGES, "temperature": 0, "max_tokens": 6, "return_token_ids": True}
    yield Case("chat/token_ids", CHAT, with_ids | {"model": MODEL_NAME})
    for name, (path, body) in _bad_bodies(tokenizer).items():
        yield Case(f"error/{name}", path, body)

    endless = generate({"max_new_tokens": 1500, "ignore_eos": True}, stream=True, **_LOGPROBS)
    yield Case("abort/logprobs", "/generate", endless | {"rid": "abort-1"}, is_aborted=True)
    if has_experts:
        body = endless | {"rid": "abort-2", "return_routed_experts": True}
        yield Case("abort/experts", "/generate", body, is_aborted=True)


def _generate_bodies(
    said: list[int], stop: str, eos: dict[str, int], tokenizer: Tokenizer
) -> dict[str, Any]:
    first = tokenizer.decode(said[:1], skip_special_tokens=False)
    half_a_character = {
        str(tokenizer.encode("\N{GOTHIC LETTER AHSA}", add_special_tokens=False)[0]): 100
    }
    return {
        "text": generate(),
        "ids": generate(input_ids=said, return_prompt_token_ids=True),
        "one_token": generate({"max_new_tokens": 1}, **_LOGPROBS),
        "logprobs": generate(top_logprobs_num=2, return_text_in_logprobs=True, **_LOGPROBS),
        "prompt_logprobs": generate(logprob_start_len=0, top_logprobs_num=2, **_LOGPROBS),
        "late_prompt_logprobs": generate(logprob_start_len=2, **_LOGPROBS),
        "chosen_logprobs": generate(token_ids_logprob=[5, 9], **_LOGPROBS),
        "scoring": generate({"max_new_tokens": 0}, logprob_start_len=0, **_LOGPROBS),
        "scoring_chosen": generate({"max_new_tokens": 0}, token_ids_logprob=[5, 9], **_LOGPROBS),
        "stop": generate({"stop": ["never said", stop]}, **_LOGPROBS),
        "stop_kept": generate({"stop": stop, "no_stop_trim": True}),
        "stop_at_limit": generate({"stop": stop, "max_new_tokens": 4}),
        "stop_half_said": generate({"stop": stop, "max_new_tokens": 3}),
        # In a pair, this token comes from prefill, which is given no stops.
        "stop_at_once": generate({"stop": first[-2:]}, **_LOGPROBS),
        "stop_id": generate({"stop_token_ids": said[2:3]}, **_LOGPROBS),
        "stop_id_kept": generate({"stop_token_ids": said[2:3], "no_stop_trim": True}),
        "stop_id_ignoring_eos": generate({"stop_token_ids": said[2:3], "ignore_eos": True}),
        "eos": generate({"logit_bias": eos}, **_LOGPROBS),
        "eos_shown": generate(
            {"logit_bias": eos, "ignore_eos": True, "skip_special_tokens": False}
        ),
        "min_tokens": generate({"logit_bias": eos, "min_new_tokens": 2}),
        "broken_text": generate({"logit_bias": half_a_character, "max_new_tokens": 2}),
        "penalties": generate({"frequency_penalty": 1.5, "repetition_penalty": 1.5}),
        "regex": generate({"regex": " (Paris|Rome)"}),
        "batch": generate(text=[PROMPT, "Ünïcödé 你好"], rid=["first", "second"], **_LOGPROBS),
        "samples": generate({"n": 2, "max_new_tokens": 3}),
    }


def _completion_bodies(said: list[int], stop: str) -> dict[str, Any]:
    bodies = {
        "text": {},
        "ids": {"prompt": said},
        "logprobs": {"logprobs": 2},
        "echo": {"echo": True},
        "echo_logprobs": {"echo": True, "logprobs": 1},
        "stop": {"stop": stop},
        "batch": {"prompt": [PROMPT, "One, two,"], "n": 2, "max_tokens": 2},
    }
    common = {"model": MODEL_NAME, "prompt": PROMPT, "temperature": 0, "max_tokens": 5}
    return {name: common | body for name, body in bodies.items()}


def _chat_bodies(eos: dict[str, int]) -> dict[str, Any]:
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    unfinished = [*MESSAGES, {"role": "assistant", "content": "Red,"}]
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}
    bodies = {
        "text": {},
        "parts": {"messages": [{"role": "system", "content": "Be brief."}, *parts]},
        "continued": {"messages": unfinished, "continue_final_message": True},
        "logprobs": {"logprobs": True, "top_logprobs": 2},
        "eos": {"logit_bias": eos},
        "schema": {"response_format": schema},
        "samples": {"n": 2, "max_tokens": 2},
    }
    common = {"model": MODEL_NAME, "messages": MESSAGES, "temperature": 0, "max_tokens": 4}
    return {name: common | body for name, body in bodies.items()}


def _rl_bodies(stop: str, has_experts: bool) -> dict[str, Any]:
    bodies = {
        "hidden_states": generate({"max_new_tokens": 3}, return_hidden_states=True),
        "sampling_mask": generate(return_sampling_mask=True),
        "sampling_support": generate(return_sampling_mask=True, sampling_logprobs_mode="support"),
    }
    if has_experts:
        bodies |= {
            "experts": generate(return_routed_experts=True, **_LOGPROBS),
            "late_experts": generate(return_routed_experts=True, routed_experts_start_len=3),
            "experts_at_stop": generate({"stop": stop}, return_routed_experts=True),
            "experts_of_one_token": generate({"max_new_tokens": 1}, return_routed_experts=True),
        }
    return bodies


def _bad_bodies(tokenizer: Tokenizer) -> dict[str, tuple[str, Any]]:
    bodies = {
        "no_prompt": {"sampling_params": {}},
        "empty_prompt": generate(input_ids=[]),
        "long_prompt": generate(input_ids=[5] * 20_000),
        "long_budget": generate({"max_new_tokens": 1_000_000}),
        "negative_budget": generate({"max_new_tokens": -1}),
        "temperature": generate({"temperature": -1}),
        "top_p": generate({"top_p": 2}),
        "logit_bias": generate({"logit_bias": {str(tokenizer.size + 1000): 1}}),
        "regex": generate({"regex": "("}),
        "late_logprobs": generate(logprob_start_len=99, **_LOGPROBS),
    }
    return {name: ("/generate", body) for name, body in bodies.items()} | {
        "no_messages": (CHAT, {"model": MODEL_NAME, "messages": []}),
        "max_tokens": (COMPLETIONS, {"model": MODEL_NAME, "prompt": PROMPT, "max_tokens": -1}),
    }
