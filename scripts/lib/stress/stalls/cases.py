"""The large requests. Each is made at a usual size, and at ten times that."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tokenway.v1 import inference_pb2 as pb

CONTEXT_TOKENS = 131_072
GENERATE, CHAT, COMPLETIONS = "/generate", "/v1/chat/completions", "/v1/completions"
GRPC_GENERATE = "/tokenway.v1.Inference/Generate"

Json = dict[str, Any]


class Fleet(Enum):
    GRPC = auto()
    HTTP_STRICT = auto()  # one HTTP worker, with --strict-outputs
    HTTP_PAIR = auto()


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    usual: int
    unit: str
    path: str
    body: Callable[[int], Json | bytes]  # of a size
    fleet: Fleet = Fleet.GRPC
    status: int = 200
    reader_stalls: bool = False


def _ids(count: int) -> list[int]:
    return [100 + i * 7919 % 40_000 for i in range(count)]


def _generate(prompt: int, output: int = 2, **fields: Any) -> Json:
    params = {"max_new_tokens": output, "ignore_eos": True}
    return {"input_ids": _ids(prompt), "sampling_params": params, **fields}


def _scored(top: int, **fields: Any) -> Callable[[int], Json]:
    asked = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": top}
    return lambda size: _generate(size, **asked, **fields)


def _scored_by_grpc(size: int) -> bytes:
    request = pb.GenerateRequest(
        input_ids=_ids(size), return_logprob=True, logprob_start_len=0, top_logprobs_num=20
    )
    request.sampling_params.max_new_tokens = 2
    return request.SerializeToString()


def _chat(content: object, **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2, **fields}


def _turns(count: int) -> Json:
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": f"Turn {i}."} for i in range(count + 1)]
    return {"messages": messages, "max_tokens": 2}


def _cjk(size: int) -> Json:
    line = "".join(chr(0x4E00 + i * 37 % 20_000) for i in range(1000))
    return _chat(line * (size // len(line)))


def _biased(prompts: int, entries: int) -> Json:
    params = {"max_new_tokens": 1, "logit_bias": dict.fromkeys(map(str, range(entries)), 1)}
    return {"input_ids": [[5]] * prompts, "sampling_params": params}


def _batch(prompts: int) -> Json:
    return {"input_ids": [[5]] * prompts, "sampling_params": {"max_new_tokens": 1}}


def _many_values(size: int) -> Json:
    return {"prompt": "Hello", "max_tokens": 2, "metadata": {"values": [[0, "a"]] * (size // 2)}}


def _long_chat_reply(size: int) -> Json:
    return _chat("Hello", max_tokens=size, ignore_eos=True, logprobs=True, top_logprobs=20)


def _echoed(size: int) -> Json:
    return {"prompt": _ids(size), "max_tokens": 2, "echo": True, "logprobs": 20}


def _long_completion(size: int) -> Json:
    return {"prompt": "Hello", "max_tokens": size, "ignore_eos": True, "logprobs": 20}


def _scored_output(size: int) -> Json:
    return _generate(8, size, return_logprob=True, top_logprobs_num=20)


def _experts(size: int) -> Json:
    return _generate(size, return_routed_experts=True)


def _hidden_states(size: int) -> Json:
    """A prefix that is cached has none, so the prompt is new."""
    return _generate(size, return_hidden_states=True) | {"input_ids": [size] * size}


def _cumulative(size: int) -> Json:
    return _generate(8, size, stream=True, return_logprob=True, top_logprobs_num=5)


def _long_field(megabytes: int) -> Json:
    return _chat("Hello", user="a" * megabytes * 1_000_000)


_TOP_20, _PROMPT = "A prompt's top 20 logprobs", (3_200, "tokens")
_PAIR, _STRICT = Fleet.HTTP_PAIR, Fleet.HTTP_STRICT
CASES = [
    Case("A prompt as text", 12_000, "tokens", CHAT, lambda size: _chat(" word" * size)),
    Case("A prompt as ids", 12_000, "tokens", GENERATE, _generate),
    Case("A chat of many turns", 800, "messages", CHAT, _turns),
    Case("An over-long CJK prompt", 800_000, "characters", CHAT, _cjk, status=400),
    Case("A body of many values", 390_000, "values", COMPLETIONS, _many_values),
    Case("A batch", 100, "prompts", GENERATE, _batch),
    Case(
        "A batch with one `logit_bias` of 3,000",
        64,
        "prompts",
        GENERATE,
        lambda n: _biased(n, 3000),
    ),
    Case("A `logit_bias`", 4_900, "entries", GENERATE, lambda size: _biased(1, size)),
    Case(_TOP_20, *_PROMPT, GENERATE, _scored(20)),
    Case(f"{_TOP_20}, streamed", *_PROMPT, GENERATE, _scored(20, stream=True)),
    Case(f"{_TOP_20}, echoed", *_PROMPT, COMPLETIONS, _echoed),
    Case(f"{_TOP_20}, by the gRPC door", *_PROMPT, GRPC_GENERATE, _scored_by_grpc),
    Case("A prompt's top 128 logprobs", *_PROMPT, GENERATE, _scored(128)),
    Case("A chat reply's top 20 logprobs", 3_200, "tokens", CHAT, _long_chat_reply),
    Case("A completion's top 20 logprobs", 3_200, "tokens", COMPLETIONS, _long_completion),
    Case("Expert rows, 94 layers × top 8", 4_000, "tokens", GENERATE, _experts),
    Case("Hidden states of 4,096 numbers", 100, "tokens", GENERATE, _hidden_states),
    Case(
        "A cumulative stream whose reader stalls",
        400,
        "tokens",
        GENERATE,
        _cumulative,
        reader_stalls=True,
    ),
    Case("Relayed: a body", 10, "MB", CHAT, _long_field, _STRICT),
    Case(
        "Relayed with `--strict-outputs`: top 20 logprobs",
        3_200,
        "tokens",
        GENERATE,
        _scored_output,
        _STRICT,
    ),
    Case("Relayed from a pair: a prompt's top 20 logprobs", *_PROMPT, GENERATE, _scored(20), _PAIR),
    Case(
        "Relayed from a pair: the same, streamed",
        *_PROMPT,
        GENERATE,
        _scored(20, stream=True),
        _PAIR,
    ),
    Case("Relayed from a pair: expert rows", 4_000, "tokens", GENERATE, _experts, _PAIR),
]
