"""The mixed requests."""

from dataclasses import dataclass
from random import Random
from typing import Any

from benchmark.prompts import Prompts
from benchmark.servers import MODEL_NAME

# Common enough to end many replies. Those with a space inside span two tokens.
_STOP_STRINGS = ("e t", "s a", "t s", "ing", "ion", "ly ")


@dataclass(frozen=True, slots=True)
class Case:
    path: str
    body: dict[str, Any]


def draw_case(draw: Random, prompts: Prompts) -> Case:
    path, make = draw.choice(list(_BODY_MAKERS.items()))
    sampling: dict[str, Any] = {}
    if draw.random() < 0.3:
        sampling["stop"] = draw.sample(_STOP_STRINGS, 2)
    if draw.random() < 0.15:
        sampling["n"] = draw.randint(2, 3)
    shape = _Shape(
        tokens=draw.randint(4, 48),
        sampling=sampling,
        stream=draw.random() < 0.5,
        logprobs=draw.random() < 0.3,
        top_logprobs=draw.choice([0, 2]),
        batch=draw.randint(2, 3) if draw.random() < 0.15 else None,
    )
    return Case(path, {"model": MODEL_NAME, "stream": shape.stream, **make(shape, prompts)})


@dataclass(frozen=True, slots=True)
class _Shape:
    tokens: int
    sampling: dict[str, Any]
    stream: bool
    logprobs: bool
    top_logprobs: int
    batch: int | None


def _generate(shape: _Shape, prompts: Prompts) -> dict[str, Any]:
    ids = [prompts.ids(40) for _ in range(shape.batch)] if shape.batch else prompts.ids(40)
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": shape.tokens, **shape.sampling}}
    if shape.logprobs:
        return {**body, "return_logprob": True, "top_logprobs_num": shape.top_logprobs}
    return body


def _chat(shape: _Shape, prompts: Prompts) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": prompts.text(120)}], **_openai_fields(shape)}
    if shape.logprobs:
        return {**body, "logprobs": True, "top_logprobs": shape.top_logprobs}
    return body


def _completion(shape: _Shape, prompts: Prompts) -> dict[str, Any]:
    prompt = [prompts.text(120) for _ in range(shape.batch)] if shape.batch else prompts.text(120)
    body = {"prompt": prompt, **_openai_fields(shape)}
    return {**body, "logprobs": shape.top_logprobs} if shape.logprobs else body


def _openai_fields(shape: _Shape) -> dict[str, Any]:
    usage = {"stream_options": {"include_usage": True}} if shape.stream else {}
    return {"max_tokens": shape.tokens, **shape.sampling, **usage}


_BODY_MAKERS = {
    "/generate": _generate,
    "/v1/chat/completions": _chat,
    "/v1/completions": _completion,
}
