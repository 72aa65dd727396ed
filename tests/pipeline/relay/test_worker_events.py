"""An HTTP worker may write its events in any way that the SSE standard allows."""

import json
import re

import pytest

from tests.support.clusters import COMPLETIONS
from tests.support.scripted_worker import scripted_worker
from tokenway_pipeline.relay.events import EventCutter, split_events

TOKEN = '{"choices":[{"index":0,"text":"error"}]}'
USAGE = '{"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":7}}'
DATA = (TOKEN, USAGE, "[DONE]")


def written(form):
    return "".join(form.replace("DATA", data) for data in DATA)


STREAMS = {
    "no space": written("data:DATA\n\n"),
    "cr": written("data: DATA\r\r"),
    "crlf": written("data: DATA\r\n\r\n"),
    "lf then crlf": written("data: DATA\n\r\n"),
    "crlf then cr": written("data: DATA\r\n\r"),
    "more blank lines": written("data: DATA\n\n\n"),
    "other fields": written(": note\nevent: message\ndata: DATA\nid: 1\n\n"),
    "pings": written(": ping\n\ndata: DATA\n\n: ping\n\n: ping\n\n"),
    "several lines": written("data: DATA\n\n").replace('{"choices"', '{\ndata: "choices"'),
    "byte order mark": "\ufeff" + written("data: DATA\n\n"),
}


@pytest.fixture
async def relay(start):
    cluster = await start(count=0, strict_outputs=True, disable_circuit_breaker=True)
    async with scripted_worker() as worker:
        worker.content_type = "text/event-stream"
        await cluster.whole("/workers", {"url": worker.url})
        yield cluster, worker


@pytest.mark.parametrize("form", [form for form in STREAMS if form != "byte order mark"])
def test_each_event_is_found_wherever_the_bytes_are_cut(form):
    stream = STREAMS[form].encode()
    for at in range(len(stream)):
        cutter = EventCutter()
        parts = [cutter.feed(stream[:at]), cutter.feed(stream[at:])]
        events = [event for part in parts for event in split_events(part)]
        assert [json.loads(data) for _, data in events if data] == [*map(json.loads, DATA[:2])]
        rest = cutter.flush()
        assert (b"".join(event for event, _ in events) + rest, rest.strip()) == (stream, b"")


async def test_every_form_is_relayed_whole_and_counted(relay):
    cluster, worker = relay
    for form, stream in STREAMS.items():
        for chunks in ([stream.encode()], re.split(rb"(?<=[\r\n])", stream.encode())):
            worker.script = lambda _, chunks=chunks: filter(None, chunks)
            before = await cluster.metric("tokenway_tokens_total", kind="completion")
            answer = await cluster.post(COMPLETIONS, {"stream": True})
            assert answer.text == stream.removeprefix("\ufeff"), form
            after = await cluster.metric("tokenway_tokens_total", kind="completion")
            assert after - before == 7, form


async def test_the_word_error_does_not_pass_for_an_ending(relay):
    cluster, worker = relay
    worker.script = lambda _: [f"data: {TOKEN}\n\n".encode()]
    _, last = (await cluster.post(COMPLETIONS, {"stream": True})).events
    assert "unfinished" in last["error"]["message"]

    worker.script = lambda _: [b'data: {"error": {"message": "mine"}}\n\n']
    events = (await cluster.post(COMPLETIONS, {"stream": True})).events
    assert events == [{"error": {"message": "mine"}}]


async def test_a_worker_that_fails_after_only_a_comment_is_retried(relay):
    cluster, worker = relay
    scripts = iter([[b": ping\n\n", None], [written("data: DATA\n\n").encode()]])
    worker.script = lambda _: next(scripts)
    assert await cluster.stream(COMPLETIONS, {}) == [*map(json.loads, DATA[:2])]
