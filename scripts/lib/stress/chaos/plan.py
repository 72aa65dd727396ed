"""Draws the requests and the faults from a seed, so that each router meets the same ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from random import Random
from typing import Any, get_args

from lib.benchmark.traffic import Prompts
from lib.harness.servers import MODEL_NAME
from lib.stress.chaos.fleet import Fault, Role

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


_REQUESTS_PER_CASE = 20
_FEWEST_CASES = 60
_HANG_UP_SHARE = 0.05
_REQUESTS_PER_POISON = 200


@dataclass(frozen=True, slots=True)
class Strike:
    worker: int
    fault: Fault


@dataclass(frozen=True, slots=True)
class Step:
    """One request, and the fault that comes as it is sent."""

    case: int
    hang_up_after: float | None
    strike: Strike | None
    poison: Case | None
    """Goes before it. Every worker fails this one."""


@dataclass(frozen=True, slots=True)
class Plan:
    roles: Sequence[Role]
    cases: list[Case]
    waves: list[list[Step]]
    """Each starts with every worker healthy, and spares at least one of each role."""
    half_dead: Sequence[int]
    """The prefill and the decode worker that hang throughout the last wave, in place of strikes."""


def draw_plan(
    seed: int, roles: Sequence[Role], requests: int, wave_size: int, prompts: Prompts
) -> Plan:
    draw = Random(seed)
    case_count = max(_FEWEST_CASES, requests // _REQUESTS_PER_CASE)
    cases = [draw_case(draw, prompts) for _ in range(case_count)]
    faults = cycle(get_args(Fault))  # In turn, so that a short run has every kind.
    # Round robin pairs first with first and last with last, so each pair gets one of these.
    half_dead = (0, len(roles) - 1) if "prefill" in roles else ()
    waves = []
    for start in range(0, requests, wave_size):
        size = min(wave_size, requests - start)
        victims = list(_draw_victims(draw, roles))
        moments = draw.sample(range(size // 5, size // 2), min(len(victims), size // 2 - size // 5))
        strikes = {at: Strike(who, next(faults)) for at, who in zip(moments, victims, strict=False)}
        if half_dead and start + size == requests:
            strikes = {}
        waves.append(
            [
                Step(
                    draw.randrange(case_count),
                    _draw_hang_up(draw),
                    strikes.get(at),
                    _poison(start + at),
                )
                for at in range(size)
            ]
        )
    return Plan(roles, cases, waves, half_dead)


def _poison(step: int) -> Case | None:
    number, place = divmod(step, _REQUESTS_PER_POISON)
    if place != _REQUESTS_PER_POISON // 2:
        return None
    controls = {"simulator": {"fault": {"kind": "refuse", "code": "INTERNAL"}}}
    body = {"text": f"poison {number}", "sampling_params": {"custom_params": controls}}
    return Case("/generate", {"model": MODEL_NAME, "stream": False, **body})


def _draw_victims(draw: Random, roles: Sequence[Role]) -> Iterator[int]:
    for role in dict.fromkeys(roles):
        peers = [number for number, each in enumerate(roles) if each == role]
        yield from draw.sample(peers, len(peers) - 1)


def _draw_hang_up(draw: Random) -> float | None:
    return draw.uniform(0, 0.2) if draw.random() < _HANG_UP_SHARE else None
