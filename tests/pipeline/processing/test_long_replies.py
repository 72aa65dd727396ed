"""A long reply is made piece by piece as it is sent, and holds what a short one would."""

import asyncio
import json
import sys
from contextlib import contextmanager

import grpc
import pytest

from tests.pipeline.dialects.chat.support import MARKERS, TEMPLATE, TOOLS, saying
from tests.support.clusters import CHAT, COMPLETIONS, HELLO, parse_events
from tests.support.simulators import until
from tests.support.tiny_model import write_tiny_model
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceStub
from tokenway_pipeline.base.json import encode, encode_lazily, lazy_array, lazy_base64
from tokenway_pipeline.base.lazy_bytes import PIECE_NUMBERS, read_column
from tokenway_pipeline.model.formats.parser import OutputParser
from tokenway_worker.engines.simulator.settings import Fault

IDS = [3 + i * 7 % 300 for i in range(400)]
SCORED = {"input_ids": IDS, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 3}
PARAMS = {"sampling_params": {"max_new_tokens": 40, "temperature": 0, "ignore_eos": True}}
OPENAI = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
FLAT = {"return_flat_raw_top_logprobs": True, "return_flat_raw_output_top_logprobs": True}
MASKS = {"return_sampling_mask": True, "return_flat_raw_sampling_mask": True}
ROWS = {"input_ids": IDS, "return_routed_experts": True, "return_indexer_topk": True}
ECHO = {"prompt": IDS, "echo": True, "logprobs": 3, **OPENAI}
EITHER_WAY = [
    ("/generate", SCORED | PARAMS),
    ("/generate", ROWS | PARAMS),
    (COMPLETIONS, ECHO),
    (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 3, **OPENAI}),
    (COMPLETIONS, {"prompt": IDS, "return_routed_experts": True, **OPENAI}),
]
WHOLE_ONLY = [
    SCORED | FLAT,
    SCORED | FLAT | {"return_flat_raw_top_logprobs_b64": True},
    {"input_ids": IDS, **MASKS},
    {"input_ids": IDS[:20], "return_hidden_states": True},
    {"input_ids": [IDS[:9], IDS[9:300]], "return_logprob": True, "logprob_start_len": 1},
]
FLEETS = {
    "single": {},
    "pair": {"layout": "pair"},
    "ids over http": {"sim": {"protocol": "http"}, "tokenize_in_router": True},
    "relayed strictly": {"sim": {"protocol": "http"}, "strict_outputs": True},
    "relayed pair": {"sim": {"protocol": "http"}, "layout": "pair"},
}
CHANGING = {"id", "created", "e2e_latency", "cached_tokens", "prompt_tokens_details"}


@contextmanager
def everything_is_long():
    small = {"PIECE_BYTES": 50, "PIECE_NUMBERS": 64, "_SHORT_BYTES": 20}
    small |= {"_MOST_SAMPLES_AT_ONCE": 1, "_MOST_CHOICES_AT_ONCE": 1}
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            for limit in small if name.startswith(("tokenway.", "tokenway_pipeline.")) else ():
                if hasattr(module, limit):
                    patch.setattr(module, limit, small[limit])
        yield


def steady(value):
    if isinstance(value, dict):
        return {key: steady(inner) for key, inner in value.items() if key not in CHANGING}
    return list(map(steady, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("fleet", FLEETS)
async def test_it_reads_the_same_in_pieces(start, fleet):
    cluster = await start(**FLEETS[fleet])

    async def replies():
        found = []
        for path, body in EITHER_WAY:
            found.append(await cluster.whole(path, body))
            events = await cluster.stream(path, body)
            if path == "/generate":  # Its events merge while one is being sent.
                found.append(events[-1])
            else:
                found += [events[0] if "pair" not in fleet else None, events[-1].get("sglext")]
        for body in WHOLE_ONLY if fleet == "single" else ():
            await cluster.post("/flush_cache")  # A cached prefix has no hidden states.
            found.append(await cluster.whole("/generate", body | PARAMS))
        return steady(found)

    expected = await replies()
    with everything_is_long():
        assert await replies() == expected


@pytest.mark.parametrize("fleet", ["single", "relayed pair"])
async def test_the_grpc_door_gives_the_same(start, fleet):
    cluster = await start(grpc_port=0, **FLEETS[fleet])
    request = pb.GenerateRequest(**SCORED, **PARAMS)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{cluster.router.grpc_port}") as channel:
        stub = InferenceStub(channel)
        [expected] = (await stub.Generate(request)).choices
        with everything_is_long():
            [whole] = (await stub.Generate(request)).choices
            streamed = pb.Chunk()
            async for chunk in stub.GenerateStream(request):
                streamed.MergeFrom(chunk)
    assert len(expected.input_logprobs.top.values) == 3 * (len(IDS) - 1)
    for choice in whole, streamed.choice:
        assert choice.input_logprobs == expected.input_logprobs
        assert choice.output_logprobs == expected.output_logprobs


async def test_a_long_reply_is_not_made_before_it_is_sent(start):
    cluster = await start()
    short = await cluster.post("/generate", SCORED | PARAMS)
    long = await cluster.post("/generate", SCORED | PARAMS | {"top_logprobs_num": 30})
    assert ("Content-Length" in short.headers, "Content-Length" in long.headers) == (True, False)
    assert [len(row) for row in long.json["meta_info"]["input_top_logprobs"][1:]] == [30] * 399


@pytest.mark.parametrize("fault", [None, "fail"])
async def test_a_stalled_reader_gets_the_waiting_tokens_in_one_event(start, fault):
    count = 1200
    faults = [Fault("fail", after_tokens=count)] if fault else []
    cluster = await start(sim={"faults": faults}, disable_retries=True)
    params = {"max_new_tokens": count + bool(fault), "ignore_eos": True}
    body = {"text": "Hello", "stream": True, "return_logprob": True, "sampling_params": params}
    async with cluster.session.post(cluster.url + "/generate", json=body) as response:
        await until(lambda: not any(member.load for member in cluster.router.registry.members))
        *events, ending = parse_events(await response.text())
    events = [event for event in events if "output_ids" in event]
    assert len(events[-1]["output_ids"]) == count
    assert len(events[-1]["meta_info"]["output_token_logprobs"]) == count
    assert len(events) < count - 100
    assert fault or ending == "[DONE]"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_can_leave_in_the_middle_of_a_long_reply(start, caplog, stream):
    cluster = await start(sim={"num_layers": 94, "experts_per_token": 8})
    body = {"input_ids": IDS * 16, "return_routed_experts": True, "stream": stream, **PARAMS}
    async with cluster.session.post(cluster.url + "/generate", json=body) as response:
        await response.content.readexactly(100_000)
        response.close()
    await cluster.until_idle()
    await until(lambda: not any("_send_" in repr(task) for task in asyncio.all_tasks()))
    assert await cluster.whole("/generate", SCORED | PARAMS)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
async def test_a_long_whole_reply_is_parsed_in_parts(start, tmp_path, monkeypatch, path):
    model = write_tiny_model(tmp_path, template=TEMPLATE, extra_special=MARKERS)
    cluster = await start(model=model, reasoning_parser="qwen3", tool_call_parser="qwen25")
    thought, text, arguments = "Hm, so. " * 200 + "Yes", "Wait. " * 250 + "Now", {"days": [7] * 500}
    call = json.dumps({"name": "forecast", "arguments": arguments})
    said = saying(cluster, f"<think>{thought}</think>{text}<tool_call>\n{call}\n</tool_call>")
    function = TOOLS[0]["function"]
    asked = {
        CHAT: {"messages": HELLO, "tools": TOOLS},
        "/v1/responses": {"input": "Hello", "tools": [{"type": "function", **function}]},
        "/v1/messages": {
            "model": "any",
            "messages": HELLO,
            "max_tokens": 7000,
            "thinking": {"type": "enabled", "budget_tokens": 6000},
            "tools": [{"name": function["name"], "input_schema": function["parameters"]}],
        },
    }[path]
    fed, feed = [], OutputParser.feed
    monkeypatch.setattr(OutputParser, "feed", lambda p, text: fed.append(text) or feed(p, text))
    reply = (await cluster.post(path, asked | said)).text
    assert reply.count(json.dumps(thought)) == reply.count(json.dumps(text)) == 1
    assert reply.count("7") >= 500
    assert not any(call in part for part in fed)


def test_lazy_parts_are_made_only_when_they_are_read():
    made = []

    def runs():
        for run in [1, 2], [], [{"a": lazy_base64([b"a", b"bc", b"d"])}, "\0"], [None]:
            made.append(run)
            yield run

    text = encode_lazily({"x": lazy_array(runs()), "y": "\0"})
    assert not made
    assert json.loads(bytes(text)) == {"x": [1, 2, {"a": "YWJjZA=="}, "\0", None], "y": "\0"}
    assert encode([lazy_array([[1], [2]])]) == b"[[1,2]]"


def test_a_lazy_column_reads_like_a_list():
    source, read = range(PIECE_NUMBERS + 9), []
    column = read_column(source, lambda part: read.extend(part) or [*part], first=[None], start=2)
    expected = [None, *source[2:]]
    assert (len(column), read) == (len(expected), [])
    for at in 0, 1, -1, slice(1), slice(3), slice(1, 4), slice(-2, 10**6), slice(10**6, None):
        assert column[at] == expected[at]
    assert len(read) < 20
