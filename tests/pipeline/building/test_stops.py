"""A worker is given a whole reply's stop strings, and the reply is what it would be without."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.clusters import CHAT, HELLO, control
from tests.support.replies import without_varying
from tests.support.simulators import Fault, until
from tests.support.tiny_model import write_tiny_model
from tokenway_pipeline.model.tokenizer import Tokenizer

PARTS = ["one", " two", " STOP", "STOP", "END", "\n", "\n\n", " ", "é", "你好", "🦀", "|", ">", "<"]
SPECIAL = ["<|im_start|>", "<|endoftext|>", "<|im_end|>"]
OUTPUTS = {"return_logprob": True, "top_logprobs_num": 2, "return_routed_experts": True}


def generate(script, stop, fields=(), controls=(), **params):
    controls = control(script=script, sglang_stops=True, **dict(controls))
    params = {"max_new_tokens": 200, "stop": stop, **controls, **params}
    return {"text": "one STO", "sampling_params": params, **dict(fields)}


def token_by_token(body):
    """A client's own interval leaves the stops to the router alone."""
    return {**body, "sampling_params": {**body["sampling_params"], "stream_interval": 1}}


def given_stops(worker):
    return [list(request.sampling_params.stop) for request in worker.requests]


def draw_request(draw, tokenizer):
    parts = draw.choices(PARTS * 3 + SPECIAL, k=draw.randint(1, 12))
    script = []
    for part in parts:  # A model can spell a word in more tokens than the tokenizer would.
        for piece in part if part not in SPECIAL and draw.random() < 0.4 else [part]:
            script += tokenizer.encode(piece, add_special_tokens=False)
    stops = []
    for _ in range(draw.randint(1, 3)):
        text = "".join(part for part in parts if part not in SPECIAL or draw.random() < 0.3)
        start = draw.randrange(len(text) + 1)
        odd = draw.choice(["STOP", "P", "\ufffd", "im_", "><", *SPECIAL])
        stops.append(odd if draw.random() < 0.15 else text[start : start + draw.randint(1, 9)])
    return generate(
        script,
        stops,
        OUTPUTS if draw.random() < 0.5 else {},
        max_new_tokens=draw.choice([200, 200, draw.randint(1, len(script))]),
        min_new_tokens=draw.choice([0] * 7 + [1]),
        ignore_eos=draw.random() < 0.3,
        no_stop_trim=draw.random() < 0.2,
        skip_special_tokens=draw.random() < 0.8,
    )


@pytest.mark.parametrize(("layout", "sentencepiece"), [("single", False), ("pair", True)])
async def test_the_reply_is_the_same_whoever_stops(start, tmp_path, layout, sentencepiece):
    model = write_tiny_model(tmp_path, sentencepiece=sentencepiece)
    cluster, tokenizer = await start(layout, model=model), Tokenizer.load(model)
    draw, seen, worker = random.Random(21), Counter(), cluster.worker
    for _ in range(100):
        body = draw_request(draw, tokenizer)
        expected = without_varying(await cluster.whole("/generate", token_by_token(body)))
        await worker.until_idle()
        reference, before = worker.requests[-1], worker.tokens_generated
        assert not reference.sampling_params.stop
        assert without_varying(await cluster.whole("/generate", body)) == expected, body
        await worker.until_idle()
        assert worker.requests[-2].request_id == reference.request_id, "it started again"
        meta = expected["meta_info"]
        if not worker.requests[-1].sampling_params.stop:
            seen["withheld"] += 1
        elif isinstance(meta["finish_reason"].get("matched"), str):
            extra = worker.tokens_generated - before - meta["completion_tokens"]
            seen["missed" if extra > 1 else "stopped"] += 1
    assert min(seen[outcome] for outcome in ("withheld", "missed", "stopped")) >= 3, seen


async def test_a_whole_reply_takes_few_messages_and_no_abort(cluster, tokenizer):
    script = tokenizer.encode("one two three\n\nuser: four", add_special_tokens=False)
    stops = ["\n\nuser:", "<|im_end|>"]
    chat = {"messages": HELLO, "stop": stops, **control(script=script, sglang_stops=True)}
    [choice] = (await cluster.whole(CHAT, chat))["choices"]
    assert (choice["message"]["content"], choice["matched_stop"]) == ("one two three", stops[0])
    [request] = cluster.worker.requests
    assert (given_stops(cluster.worker), cluster.worker.aborts) == ([stops], [])
    assert request.sampling_params.stream_interval > 1


@pytest.mark.parametrize(
    ("sim", "fields"),
    [
        ({"skip_tokenizer_init": True}, {}),
        ({}, {"stream": True}),
        ({}, {"min_tokens": 1}),
        ({}, {"stop": [f"STOP{number}" for number in range(33)]}),
    ],
)
async def test_some_workers_and_requests_get_no_stops(start, sim, fields):
    cluster = await start(sim=sim)
    answer = await cluster.post(CHAT, {"messages": HELLO, "max_tokens": 3, "stop": "END", **fields})
    assert (answer.status, given_stops(cluster.worker)) == (200, [[]])
    assert cluster.worker.requests[0].sampling_params.stream_interval <= 1


async def test_a_worker_that_stops_too_early_cuts_no_reply_short(start, tmp_path, tiny_model):
    """Its tokenizer reads "one" as "END"."""
    other = write_tiny_model(tmp_path)
    saved = json.loads((other / "tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    vocab["one"], vocab["END"] = vocab["END"], vocab["one"]
    (other / "tokenizer.json").write_text(json.dumps(saved))
    cluster = await start(model=other, tokenizer_path=str(tiny_model))
    script = Tokenizer.load(tiny_model).encode("one two END three", add_special_tokens=False)
    body = generate(script, "END", OUTPUTS)
    reply = without_varying(await cluster.whole("/generate", body))
    assert (reply["text"], given_stops(cluster.worker)) == ("one two ", [["END"], []])
    assert reply == without_varying(await cluster.whole("/generate", token_by_token(body)))


async def test_a_worker_that_has_lost_its_tokenizer_still_answers(start, tokenizer):
    cluster = await start(sim={"skip_tokenizer_init": True}, retry_max_retries=1)
    [member] = cluster.router.registry.members
    member.worker.profile = replace(member.worker.profile, takes_stops=True)  # as it last said
    script = tokenizer.encode("one END two", add_special_tokens=False)
    assert (await cluster.whole("/generate", generate(script, "END")))["text"] == "one "
    assert given_stops(cluster.worker) == [["END"], []]


async def test_a_stop_can_span_a_resume(start, tokenizer):
    cluster = await start(count=2, retry_initial_backoff_ms=1)
    script = tokenizer.encode("one two three four five", add_special_tokens=False)
    fault = {"kind": "fail", "after_tokens": 3}
    body = generate(script, "three four", controls={"continues": True, "fault": fault})
    reply = await cluster.whole("/generate", body)
    assert (reply["text"], reply["meta_info"]["resumed"]) == ("one two ", 1)
    assert sorted(map(given_stops, cluster.workers)) == [[[]], [["three four"]]]


@pytest.mark.parametrize("fields", [{}, OUTPUTS])
async def test_a_worker_that_misses_the_stop_is_stopped(single, tokenizer, fields):
    script = [tokenizer.encode(letter, add_special_tokens=False)[0] for letter in "STOP"]
    single.worker.settings.faults = [Fault("hang", after_tokens=len(script))]
    body = generate(script, "STOP", fields, {"chunk_sizes": [4]})
    reply = await single.whole("/generate", body)
    assert (reply["output_ids"], reply["meta_info"]["finish_reason"]["matched"]) == (script, "STOP")
    assert ("routed_experts" in reply["meta_info"]) == bool(fields)
    await until(lambda: single.worker.aborts)
