"""Replies that only an HTTP worker with parsers, or a broken one, writes."""

import json

import pytest

from tests.router.api.grpc.support import ask, chat, failure, generate
from tests.support.scripted_worker import scripted_worker
from tokenway.v1 import inference_pb2 as pb

USAGE = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 2}}
CALLS = [
    {"index": 0, "id": f"c{i}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    for i in range(2)
]
MESSAGE = {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": CALLS}
WHOLE = {"choices": [{"index": 0, "message": MESSAGE, "finish_reason": "tool_calls", "odd": 1}]}
ENVELOPE = {"id": "r", "prompt_token_ids": [5], "timings": 2}
DELTAS = [
    {"role": "assistant", "content": ""},
    {"reasoning": "H"},
    {"reasoning_content": "m"},
    {"tool_calls": [{"index": 0, "id": "c0", "function": {"name": "f", "arguments": "{"}}]},
    {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}, {**CALLS[1], "index": 1}]},
]


def events(*documents):
    return [*(b"data: %b\n\n" % json.dumps(one).encode() for one in documents), b"data: [DONE]\n\n"]


@pytest.fixture
async def scripted(open_door):
    cluster = await open_door(count=0)
    async with scripted_worker() as worker:
        await cluster.whole("/workers", {"url": worker.url})
        yield cluster, worker


async def test_calls_reasoning_and_unknown_outputs(scripted):
    cluster, worker = scripted
    calls = [pb.ToolCall(index=i, id=f"c{i}", name="f", arguments="{}") for i in range(2)]
    choice = pb.Choice(reasoning_content="Hm", tool_calls=calls, finish_reason="tool_calls")
    choice.extra_json = '{"timings":2,"odd":1}'
    choice.prompt_token_ids.append(5)
    usage = pb.Usage(prompt_tokens=9, completion_tokens=4, cached_tokens=2)
    expected = pb.Reply(id="r", choices=[choice], usage=usage)
    request = chat({"cache_salt": "x"}, rid="r", json_schema='{"b": 1, "a": 2}')

    worker.script = lambda _: [json.dumps(WHOLE | ENVELOPE | {"usage": USAGE}).encode()]
    assert await ask(cluster, request) == await ask(cluster, request, stream=True) == expected
    assert (await ask(cluster, request).initial_metadata())["x-from-worker"] == "yes"
    sent = json.loads(worker.bodies[0])
    assert list(sent["response_format"]["json_schema"]["schema"]) == ["b", "a"]
    assert sent["cache_salt"] == "x"

    parts = [{"delta": delta} for delta in DELTAS] + [{"finish_reason": "tool_calls", "odd": 1}]
    documents = [{"choices": [{"index": 0, **part}]} for part in parts]
    documents[0] |= ENVELOPE
    worker.content_type = "text/event-stream"
    worker.script = lambda _: events(*documents, {"choices": [], "usage": USAGE})
    assert await ask(cluster, request, stream=True) == expected


async def test_a_bad_reply_is_an_error(scripted):
    cluster, worker = scripted
    for body in (b"{}", b"<html>", b'{"output_ids": ["a"], "meta_info": {}}'):
        worker.script = lambda _, body=body: [body]
        status, details, _ = await failure(ask(cluster, generate()))
        assert (status, details.startswith("the worker's reply")) == ("UNAVAILABLE", True)

    worker.content_type = "text/event-stream"
    first = {"text": "a", "output_ids": [1], "meta_info": {"completion_tokens": 1}}
    worker.script = lambda _: [b"".join(events(first, {"error": {"message": "No", "code": 400}}))]
    call = cluster.door.GenerateStream(generate())
    assert (await call.read()).choice.text == "a"
    assert (await failure(call.read()))[:2] == ("INVALID_ARGUMENT", "No")
