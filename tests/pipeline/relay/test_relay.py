"""Nothing is lost between a client and an HTTP worker, in either direction."""

import base64
import gc
import json
import random

import pytest

from tests.support.clusters import CHAT, COMPLETIONS, HELLO
from tests.support.scripted_worker import scripted_worker
from tests.support.simulators import until
from tokenway_pipeline.processing.sink import Sink

NUMBERS = ["0", "-0.0", "1.0", "1E+2", "9223372036854775807", "-36893488147419103232", "1e-400"]
STRINGS = ['""', '"é😀"', '"\\u00e9\\ud83d\\ude00\\/"', '"a\\"b,\\\\"', '"\\"id\\":\\"x\\""']


def arbitrary_json(draw, depth=0):
    kind = draw.randrange(5 if depth < 3 else 3)
    if kind < 3:
        return draw.choice([["null", "true", "false"], NUMBERS, STRINGS][kind])
    items = [arbitrary_json(draw, depth + 1) for _ in range(draw.randrange(4))]
    if kind == 3:
        return "[" + " , ".join(items) + "]"
    return "{" + ",".join(f'"k{draw.random()}" : {item}' for item in items) + "}"


def as_written(text):
    """Keeps the order of keys, and the digits of numbers."""
    return json.loads(text, object_pairs_hook=list, parse_float=str, parse_int=str)


def cut(data, draw):
    cuts = sorted(draw.sample(range(len(data)), min(len(data), draw.randrange(12))))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True) if a < b]


@pytest.fixture
async def relay(start):
    cluster = await start(count=0, disable_circuit_breaker=True)
    async with scripted_worker() as worker:
        await cluster.whole("/workers", {"url": worker.url})
        yield cluster, worker


async def test_arbitrary_fields_reach_the_worker_unchanged(relay):
    cluster, worker = relay
    draw = random.Random(3)
    known = ["sampling_params", "temperature", "stream_options", "n", "text", "input_ids", "model"]
    for _ in range(150):
        names = draw.sample([*known, "é", "zeta", "alpha", "a b", ""], draw.randrange(8))
        body = "{" + ", ".join(f'"{name}":{arbitrary_json(draw)}' for name in names) + "}"
        answer = await cluster.post(draw.choice(["/generate", CHAT, COMPLETIONS]), body.encode())
        if answer.status == 400:  # The one bound that holds for a relay too.
            assert answer.error["param"] == "n"
            continue
        *fields, (last, _) = as_written(worker.bodies.pop())
        unset = [(name, None) for name in ("temperature", "n", "model")]
        fields, sent = ([f for f in each if f not in unset] for each in (fields, as_written(body)))
        assert (fields, last) == (sent, "rid")


@pytest.mark.parametrize("stream", [False, True])
async def test_the_reply_comes_back_byte_for_byte_but_for_the_id(relay, stream):
    cluster, worker = relay
    draw = random.Random(4)
    worker.content_type = "text/event-stream" if stream else "application/json"
    for _ in range(60):
        padding = "A" * draw.choice([0, 500, 3000])
        reply = f'{{"x":{arbitrary_json(draw)},"b":"{padding}","meta_info": {{"id" : "RID"}}}}'
        if stream:
            gap = draw.choice(["\n\n", "\r\n\r\n"])
            reply = gap.join(
                [": hi", f"data: {reply}", f"event: e\ndata: {reply}", "data: [DONE]", ""]
            )
        worker.script = lambda body, r=reply: cut(r.replace("RID", body["rid"]).encode(), draw)
        answer = await cluster.post("/generate", {"rid": 'my "é"', "stream": stream})
        assert answer.text == reply.replace("RID", 'my \\"é\\"')
        assert answer.headers["X-From-Worker"] == "yes"
    assert {len(json.loads(body)["rid"]) for body in worker.bodies} == {32}


async def test_a_store_reference_keeps_the_engines_id(relay):
    cluster, worker = relay

    def reply(body):
        return {"meta_info": {"output_store_ref": {"id": body["rid"], "s": "}"}, "id": body["rid"]}}

    worker.script = lambda body: [json.dumps(reply(body)).encode()]
    meta = (await cluster.whole("/generate", {"rid": "mine"}))["meta_info"]
    assert (meta["id"], meta["output_store_ref"]["id"]) == (
        "mine",
        json.loads(worker.bodies[0])["rid"],
    )


async def test_each_prompt_of_a_batch_gets_its_own_id_back(start):
    cluster = await start("pair", sim={"protocol": "http"})
    for rid, expected in [(["a", "ab"], ["a", "ab"]), ("r", ["r_0", "r_1"])]:
        replies = await cluster.whole("/generate", {"input_ids": [[5], [6]], "rid": rid})
        assert [reply["meta_info"]["id"] for reply in replies] == expected


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (422, 1), (501, 1), (503, 5)])
async def test_an_error_is_passed_on_as_it_is(relay, status, tries):
    cluster, worker = relay
    worker.status, worker.content_type, worker.script = status, "text/plain", lambda _: [b"no"]
    answer = await cluster.post("/generate", {"stream": True})
    assert (answer.status, answer.text, answer.headers["Content-Type"]) == (
        status,
        "no",
        "text/plain",
    )
    assert len({json.loads(body)["rid"] for body in worker.bodies}) == tries


async def test_a_reply_that_breaks_is_retried_until_a_byte_was_passed_on(relay):
    cluster, worker = relay
    scripts = iter([[b'{"half":', None], [b'{"whole":1}']])
    worker.script = lambda _: next(scripts)
    assert await cluster.whole("/generate", {}) == {"whole": 1}

    worker.content_type = "text/event-stream"
    for ending in ([b"data: {", None], [b"data: {"], []):
        scripts = iter([[b"data: {", None], [b'data: {"a":1}\n\n', *ending]])
        first, last = (await cluster.post("/generate", {"stream": True})).events
        assert (first, last["error"]["type"]) == ({"a": 1}, "server_error")


async def test_any_bytes_from_a_worker_end_in_a_reply_or_a_clean_error(start):
    cluster = await start(
        count=0, strict_outputs=True, disable_retries=True, disable_circuit_breaker=True
    )
    draw = random.Random(5)
    words = [
        b"data: ",
        b"\n",
        b"\n\n",
        b"\r",
        b"{",
        b"}",
        b'"',
        b"[DONE]",
        b"\xff",
        b":",
        b"[",
        b"]",
    ]
    shapes = [b'"meta_info":', b'"choices":', b'"routed_experts":"', b'"sglext":{}', b"null", b","]
    samples = [
        b'{"output_ids":[1],"meta_info":{"prompt_tokens":1,"completion_tokens":2,"routed_experts":"AAAA"}}',
        b'{"choices":[],"sglext":{"routed_experts":"AAAA"},"usage":{"prompt_tokens":2}}',
        b'{"choices":[{"logprobs":{"tokens":[1],"token_logprobs":3},"meta_info":[]}],"error":0}',
    ]
    async with scripted_worker() as prefill, scripted_worker() as decode:
        for worker, role in [(prefill, "prefill"), (decode, "decode")]:
            await cluster.whole("/workers", {"url": worker.url, "worker_type": role})
        for _ in range(200):
            stream = draw.random() < 0.7
            for worker in (prefill, decode):
                noise = b"".join(draw.choices(words + shapes, k=draw.choice([0, 0, 3, 30])))
                data = draw.choice(samples)
                data = b"data: %b\n\n%bdata: [DONE]\n\n" % (data, noise) if stream else data + noise
                worker.content_type = "text/event-stream" if stream else "application/json"
                worker.script = lambda _, data=data: cut(data, draw)
            body = {"stream": stream, "return_routed_experts": True, "echo": True, "logprobs": 1}
            async with cluster.session.post(cluster.url + COMPLETIONS, json=body) as response:
                assert response.status in (200, 502)
                await response.read()
    assert await cluster.metric("tokenway_requests_total", status="500") == 0


async def test_large_tensors_are_merged_piece_by_piece(start):
    cluster = await start(count=0, strict_outputs=True)
    draw = random.Random(6)
    prompt_rows, output_rows = draw.randbytes(4 * 100_001), draw.randbytes(4 * 70_000)
    async with scripted_worker() as prefill, scripted_worker() as decode:
        for worker, role, count, rows in [
            (prefill, "prefill", 1, prompt_rows),
            (decode, "decode", 70_001, bytes(len(prompt_rows)) + output_rows),
        ]:
            meta = {"prompt_tokens": 100_001, "completion_tokens": count}
            meta["routed_experts"] = base64.b64encode(rows).decode()
            reply = json.dumps({"meta_info": meta}).replace("/", "\\/").encode()
            worker.script = lambda _, reply=reply: cut(reply, draw)
            await cluster.whole("/workers", {"url": worker.url, "worker_type": role})
        reply = await cluster.whole("/generate", {"return_routed_experts": True})
    assert base64.b64decode(reply["meta_info"]["routed_experts"]) == prompt_rows + output_rows


async def test_other_routes_are_relayed_verbatim_to_single_http_workers(relay, single):
    cluster, worker = relay
    for path in ("/v1/embeddings", "/v1/rerank", "/v1/score", "/v1/responses", "/v1/messages"):
        assert (
            await cluster.post(path, b'{ "input": 1.50 }', headers={"X-Mine": "1"})
        ).status == 200
        assert (worker.bodies[-1], worker.headers[-1]["X-Mine"]) == (b'{ "input": 1.50 }', "1")
        if path == "/v1/responses":
            continue
        refusal = await single.post(path, {"input": "a"})
        field = "model" if path == "/v1/embeddings" else path  # A gRPC worker could have it.
        field = "messages" if path == "/v1/messages" else field
        assert (refusal.status, refusal.error["message"].partition(":")[0]) == (400, field)


async def test_relayed_tokens_are_counted(start):
    cluster = await start(sim={"protocol": "http"})
    await cluster.whole(
        "/generate", {"input_ids": [[5, 6], [7]], "sampling_params": {"max_new_tokens": 2}}
    )
    await cluster.stream("/generate", {"input_ids": [5], "sampling_params": {"max_new_tokens": 3}})
    await cluster.whole(COMPLETIONS, {"prompt": [5], "max_tokens": 1})
    assert await cluster.metric("tokenway_tokens_total", kind="prompt") == 5
    assert await cluster.metric("tokenway_tokens_total", kind="completion") == 8


@pytest.mark.parametrize("stream", [False, True])
async def test_a_finished_request_is_freed_without_a_collection(start, protocol, layout, stream):
    cluster = await start(layout, sim={"protocol": protocol})
    body = {"input_ids": [5], "stream": stream, "return_routed_experts": True}
    gc.collect()
    gc.disable()
    try:
        assert (await cluster.post("/generate", body)).status == 200
        await cluster.get("/health")
        await until(lambda: not any(isinstance(thing, Sink) for thing in gc.get_objects()))
    finally:
        gc.enable()


async def test_null_means_unset_to_an_http_worker_too(start):
    cluster = await start(sim={"protocol": "http"})
    unset = {"model": None, "n": None, "stream": None}
    await cluster.whole(COMPLETIONS, {"prompt": "a", "max_tokens": 1} | unset)
    await cluster.whole("/v1/embeddings", {"input": "a", "model": None})
    # Engines give the first a meaning of its own, and the router does not know the second.
    kept = {"messages": HELLO, "max_tokens": None, "unheard_of": None}
    await cluster.whole(CHAT, kept | unset)
    assert json.loads(cluster.worker.bodies[-1]).keys() - {"rid"} == kept.keys()
