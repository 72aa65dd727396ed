"""Routed experts on each route, protocol and layout."""

import asyncio
import base64
from dataclasses import dataclass

import numpy as np
import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO, control
from tests.support.simulators import until

GENERATE = "/generate"
PROMPT = list(range(10, 50))
SHAPES = {"4x2": (4, 2), "7x5": (7, 5)}


@dataclass
class Rollout:
    ids: list
    rows: np.ndarray
    finish: str
    cached: int


class Trainer:
    def __init__(self, cluster, route, shape):
        self.cluster, self.route, self.shape = cluster, route, shape

    def body(self, prompt, params, **fields):
        fields = {"return_routed_experts": True, **fields}
        if self.route == GENERATE:
            params = {"max_new_tokens": params.pop("max_tokens"), **params}
            return {"input_ids": prompt, "sampling_params": params, **fields}
        asked = (
            {"input_ids": prompt, "messages": HELLO} if self.route == CHAT else {"prompt": prompt}
        )
        return {**asked, **params, "return_token_ids": True, **fields}

    async def roll(self, prompt=PROMPT, params=None, **fields):
        body = self.body(prompt, {"max_tokens": 6, **(params or {})}, **fields)
        reply = await self.cluster.whole(self.route, body)
        if self.route == GENERATE:
            meta = reply["meta_info"]
            ids, finish, cached = (
                reply["output_ids"],
                meta["finish_reason"]["type"],
                meta["cached_tokens"],
            )
        else:
            [choice], meta = reply["choices"], reply.get("sglext") or {}
            ids, finish = (
                choice.get("token_ids") or choice["response_token_ids"],
                choice["finish_reason"],
            )
            cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
        rows = self.decode(meta["routed_experts"]) if "routed_experts" in meta else None
        return Rollout(ids, rows, finish, cached)

    def decode(self, text):
        return np.frombuffer(base64.b64decode(text, validate=True), "<i4").reshape(-1, *self.shape)

    def assert_rows(self, rows, tokens, start=0):
        expected = self.cluster.worker.expected_rows("routed_experts", tokens)[start:-1]
        np.testing.assert_array_equal(rows, expected)


@pytest.fixture(params=[GENERATE, CHAT, COMPLETIONS])
def route(request):
    return request.param


@pytest.fixture(params=SHAPES)
async def trainer(request, start, route, protocol, layout):
    layers, top_k = shape = SHAPES[request.param]
    sim = {"protocol": protocol, "num_layers": layers, "experts_per_token": top_k}
    # One of the two shapes also stands for the older engines, which repeat the prompt's rows.
    sim["decode_repeats_prompt_rows"] = request.param == "7x5"
    return Trainer(await start(layout, sim=sim, strict_outputs=True), route, shape)


async def test_rows_are_right_from_any_start_cached_or_stopped_or_aborted(trainer, tokenizer):
    cluster = trainer.cluster
    first = await trainer.roll()
    assert first.rows.shape == (len(PROMPT) + 6 - 1, *trainer.shape)
    trainer.assert_rows(first.rows, PROMPT + first.ids)

    for start in (0, 7, len(PROMPT)):
        again = await trainer.roll(routed_experts_start_len=start)
        assert again.cached in (32, None)  # The engine's OpenAI routes do not report it.
        trainer.assert_rows(again.rows, PROMPT + first.ids, start)

    one = await trainer.roll(params={"max_tokens": 1})
    trainer.assert_rows(one.rows, PROMPT + one.ids)
    assert (await trainer.roll(return_routed_experts=False)).rows is None

    for start in (-2, len(PROMPT) + 1):
        body = trainer.body(PROMPT, {"max_tokens": 1}, routed_experts_start_len=start)
        answer = await cluster.post(trainer.route, body)
        assert (answer.status, answer.error["param"]) == (400, "routed_experts_start_len")

    script = tokenizer.encode("one two STOP" + " three" * 300, add_special_tokens=False)
    stopped = await trainer.roll(
        params={"max_tokens": 300, "stop": "STOP", **control(script=script)}
    )
    assert (stopped.ids, stopped.finish) == (script[:3], "stop")
    trainer.assert_rows(stopped.rows, PROMPT + script[:3])

    made = cluster.worker.tokens_generated
    slow = {"max_tokens": 5000, **control(step_seconds=0.005)}
    running = asyncio.create_task(trainer.roll(params=slow, rid="mine"))
    await until(lambda: cluster.worker.tokens_generated >= made + 3)
    assert (await cluster.whole("/abort_request", {"rid": "mine"})) == {"aborted": 1}
    aborted = await running
    assert (aborted.finish, 3 <= len(aborted.ids) < 5000) == ("abort", True)
    trainer.assert_rows(aborted.rows, PROMPT + aborted.ids)
    await cluster.until_idle()


async def test_the_slices_of_an_episode_join_to_the_whole(trainer):
    tokens, slices = list(PROMPT), []
    for turn in range(3):
        start = sum(map(len, slices))
        rollout = await trainer.roll(tokens, routed_experts_start_len=start)
        slices.append(rollout.rows)
        whole = tokens + rollout.ids
        tokens = [*whole, 60 + turn, 61]
    trainer.assert_rows(np.concatenate(slices), whole)

    for count in (6, 1):
        body = trainer.body(PROMPT, {"max_tokens": count})
        body.pop("return_token_ids", None)
        events = await trainer.cluster.stream(trainer.route, body)
        holders = [event.get("meta_info") or event.get("sglext") or {} for event in events]
        [text] = [holder["routed_experts"] for holder in holders if holder.get("routed_experts")]
        trainer.assert_rows(trainer.decode(text), whole[: len(PROMPT) + count])
        assert not any(event.get("usage") for event in events)


async def test_minus_one_is_left_to_an_http_worker(start, protocol, layout):
    trainer = Trainer(await start(layout, sim={"protocol": protocol}), GENERATE, (4, 2))
    if protocol == "http":
        rollout = await trainer.roll(routed_experts_start_len=-1)
        trainer.assert_rows(rollout.rows, PROMPT + rollout.ids, len(PROMPT) - 1)
    else:
        body = trainer.body(PROMPT, {"max_tokens": 1}, routed_experts_start_len=-1)
        answer = await trainer.cluster.post(GENERATE, body)
        assert (answer.status, answer.error["param"]) == (400, "routed_experts_start_len")
