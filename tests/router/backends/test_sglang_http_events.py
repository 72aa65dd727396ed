"""Streams of `/generate` as SGLang writes them, cut anywhere, and those that go wrong."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from tests.support.simulators import until
from tokenway.backends.sglang.http_events import EventReader
from tokenway_pipeline.base.errors import WorkerError

ABORT = {"type": "abort", "message": "Abort in waiting queue"}


def event(ids, count, text="", scored=None, separators=(",", ":"), **meta):
    scored = ids if scored is None else scored
    meta |= {"completion_tokens": count, "output_token_logprobs": [[-1, i, None] for i in scored]}
    document = {"text": text, "output_ids": ids, "meta_info": meta}
    return b"data: %b\n\n" % json.dumps(document, separators=separators).encode()


@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 200), max_size=3), st.text('a"\\é[],:')), min_size=1
    ),
    st.sampled_from([(",", ":"), (", ", ": ")]),
    st.integers(1, 200),
)
def test_a_cumulative_stream_is_read_as_its_increments(steps, separators, piece_size):
    ids, text, stream = [], '"output_ids":[', b""
    for new_ids, new_text in steps:
        ids, text = ids + new_ids, text + new_text
        stream += event(ids, len(ids), text, separators=separators)
    reader = EventReader(is_cumulative=True)
    pieces = [stream[at : at + piece_size] for at in range(0, len(stream), piece_size)]
    events = [reader.read(line) for piece in pieces for line in reader.lines(piece)]
    expected = [new_ids for new_ids, _ in steps]
    assert [json.loads(bytes(each.output_ids)) for each in events] == expected
    columns = [json.loads(bytes(each.meta_info.output_token_logprobs)) for each in events]
    assert [[entry[1] for entry in column] for column in columns] == expected
    assert [json.loads(bytes(each.text)) for each in events[1:]] == [new for _, new in steps[1:]]


@pytest.mark.parametrize("is_cumulative", [False, True])
def test_the_prompts_logprobs_are_decoded_once(is_cumulative):
    reader = EventReader(is_cumulative=is_cumulative)
    line = event([1], 1, input_token_logprobs=[[None, 5, None], [-2, 6, None]]).strip()
    sizes = [len(json.loads(bytes(reader.read(line).meta_info.input_token_logprobs))) for _ in "ab"]
    assert sizes == [2, 0]


def test_text_may_be_taken_back_and_ids_may_not():
    reader = EventReader(is_cumulative=True)
    reader.read(event([1, 2], 2, "one two"))
    assert bytes(reader.read(event([1, 2, 3], 3, "one")).output_ids) == b"[3]"
    with pytest.raises(WorkerError, match="took back some of its output_ids"):
        reader.read(event([1, 2, 34], 3, "one"))


@asynccontextmanager
async def scripted_engine(model, script, *, incremental):
    async def info(_):
        args = {"model_path": str(model), "incremental_streaming_output": incremental}
        return web.json_response(args)

    async def generate(request):
        if isinstance(script, web.Response):
            return script
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in script:
            await response.write(piece)
            await asyncio.sleep(0)
        return response

    app = web.Application()
    app.add_routes([web.get(path, info) for path in ("/model_info", "/server_info", "/health")])
    app.add_routes([web.post("/generate", generate)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@pytest.fixture
def ask(start, tiny_model):
    async def ask_engine(script, *, incremental=True):
        cluster = await start(count=0, tokenize_in_router=True, disable_retries=True)
        async with scripted_engine(tiny_model, script, incremental=incremental) as url:
            await cluster.post("/workers", {"url": url})
            await until(cluster.router.registry.is_ready)
            return await cluster.post("/generate", {"input_ids": [9], "return_logprob": True})

    return ask_engine


@pytest.mark.parametrize(
    "script",
    [
        [event([11], 1), event([12], 2), event([12], 2, scored=[11, 12], finish_reason=ABORT)],
        # The engine joins the messages that are waiting for its writer.
        [event([11], 1), event([12, 12], 2, scored=[12, 11, 12], finish_reason=ABORT)],
    ],
)
async def test_what_the_abort_of_a_retracted_request_repeats_is_dropped(ask, script):
    reply = (await ask(script)).json
    assert reply["output_ids"] == [11, 12]
    assert [entry[1] for entry in reply["meta_info"]["output_token_logprobs"]] == [11, 12]


@pytest.mark.parametrize(
    ("script", "incremental", "status", "words"),
    [
        ([event([11], 1), event([11, 12], 2)], True, 502, "more tokens than it counts"),
        ([event([11], 1), event([12], 2)], False, 502, "took back"),
        ([event([11], 1), b"data: [DONE]\n\n"], True, 502, "ended unfinished"),
        ([b'data: {"output_ids":["a"],"meta_info":{}}\n\n'], True, 502, "malformed"),
        ([event([], 0, finish_reason={"type": "odd"})], True, 502, "'odd'"),
        ([event([], 0, finish_reason=ABORT | {"status_code": 503})], True, 503, "waiting queue"),
        ([b'data: {"error":{"message":"too long","code":400}}\n\n'], True, 400, "too long"),
        (web.json_response({"error": {"message": "bad"}}, status=400), True, 400, "bad"),
        (web.json_response({"error": "Unauthorized"}, status=401), True, 502, "Unauthorized"),
        (web.json_response({}), True, 502, "with a stream"),
    ],
)
async def test_a_broken_stream_is_an_error(ask, script, incremental, status, words):
    answer = await ask(script, incremental=incremental)
    assert (answer.status, words in answer.error["message"]) == (status, True), answer.text
