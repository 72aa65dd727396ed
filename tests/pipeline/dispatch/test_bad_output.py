"""A worker answers with success, and what it sends is a failure."""

import json
from contextlib import AsyncExitStack

import pytest

from tests.support.clusters import CHAT, COMPLETIONS
from tests.support.routing import body
from tests.support.scripted_worker import scripted_worker

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FULL = "The request queue is full."
DONE = b"data: [DONE]\n\n"


def event(document):
    name = f"event: {document['type']}\n" if "type" in document else ""
    return f"{name}data: {json.dumps(document)}\n\n".encode()


def stream_of(path, status=None, message=FULL):
    """As SGLang writes it: a good stream, or one whose request was ended with this status."""
    if path == RESPONSES:
        opening = [{"type": f"response.{step}"} for step in ("created", "in_progress")]
        failed = {"error": {"code": "server_error", "message": message}}
        text = {"type": "response.output_text.delta", "delta": "Hi"}
        last = {"type": "response.failed", "response": failed} if status else text
        return [*map(event, opening), event(last)]
    if path == MESSAGES:
        kind = "overloaded_error" if status == 503 else "invalid_request_error"
        error = {"type": "error", "error": {"type": kind, "message": message}}
        middle = error if status else {"type": "content_block_start"}
        return [event({"type": "message_start"}), event(middle), event({"type": "message_stop"})]
    if path == "/generate":
        finish = {"type": "abort", "status_code": status, "message": message} if status else None
        return [event({"text": "", "meta_info": {"finish_reason": finish}}), DONE]
    error = {"error": {"object": "error", "message": message, "code": status}}
    return [event(error if status else {"choices": [{"text": "Hi"}]}), DONE]


@pytest.fixture
async def fleet(start):
    flags = {"retry_initial_backoff_ms": 1, "disable_circuit_breaker": True}
    cluster = await start(count=0, policy="round_robin", **flags)
    async with AsyncExitStack() as stack:
        for _ in range(2):
            cluster.workers.append(await stack.enter_async_context(scripted_worker()))
            cluster.worker.content_type = "text/event-stream"
            await cluster.whole("/workers", {"url": cluster.worker.url})
        yield cluster


def script(workers, chunks):
    for worker in workers:
        worker.script = lambda _: chunks
        worker.bodies.clear()


@pytest.mark.parametrize("path", ["/generate", CHAT, COMPLETIONS, RESPONSES, MESSAGES])
async def test_a_stream_that_opens_with_a_full_queue_is_retried(fleet, path):
    full, idle = fleet.workers
    good, refusal = stream_of(path), stream_of(path, 503)
    whole = b"".join(refusal)
    script([idle], good)
    for chunks in refusal, [whole], [bytes([byte]) for byte in whole]:
        script([full], chunks)
        answer = await fleet.post(path, {"stream": True})
        assert (answer.text.encode(), len(full.bodies)) == (b"".join(good), 1)
    assert await fleet.metric("tokenway_retries_total", kind="restart") == 3

    script(fleet.workers, refusal)
    answer = await fleet.post(path, {"stream": True})
    assert (answer.status, FULL in answer.text) == (503, True)
    assert answer.headers["Content-Type"].startswith("application/json")

    # Neither a wrong request nor an aborted one is tried again, nor one that has shown output.
    shown = good[:-1] + refusal if path != RESPONSES else good + refusal[-1:]
    for chunks in stream_of(path, 400, "Too long"), stream_of(path, 499, "Aborted"), shown:
        script(fleet.workers, chunks)
        answer = await fleet.post(path, {"stream": True})
        assert (answer.text.encode(), len(full.bodies + idle.bodies)) == (b"".join(chunks), 1)


async def test_a_stream_that_ends_in_its_preamble_is_retried(fleet):
    script(fleet.workers[:1], stream_of(RESPONSES)[:2])
    script(fleet.workers[1:], stream_of(RESPONSES))
    answer = await fleet.post(RESPONSES, {"stream": True})
    assert answer.text.encode() == b"".join(stream_of(RESPONSES))


@pytest.mark.parametrize("stream", [False, True])
async def test_an_id_outside_the_vocabulary_never_reaches_the_client(
    start, tiny_model, tokenizer, stream
):
    # The second worker makes ids from a far larger vocabulary than the model's.
    sims = [{"served_model_name": "a"}, {"served_model_name": "a", "vocab_size": 10**5}]
    flags = {"policy": "round_robin", "retry_initial_backoff_ms": 1, "model_path": str(tiny_model)}
    cluster = await start(count=2, sim=sims, **flags)
    asked = body([5, 6], 8, stream=stream)
    first, second = [await cluster.post("/generate", asked) for _ in range(2)]
    ids = [(one.events[-2] if stream else one.json)["output_ids"] for one in (first, second)]
    assert (ids[1], max(ids[0]) < tokenizer.size) == (ids[0], True)
    assert await cluster.metric("tokenway_output_mismatches_total", output="output_ids") == 1

    strict = await start(count=2, sim=sims, strict_outputs=True, **flags)
    answers = [await strict.post("/generate", asked) for _ in range(2)]
    assert (answers[1].status, answers[1].error["code"]) == (502, "output_mismatch")
