"""`sglang.api.v1`, against a replay of what SGLang 1.0.1 really sent and accepted.

scripts/record_sglang_api.py makes the recordings.
"""

import asyncio
import json
import shutil
from base64 import b64decode
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.clusters import CHAT, HELLO
from tests.support.routing import join
from tests.support.simulators import until
from tokenway.protos import sglang_api_pb2 as pb

RECORDINGS = json.loads((Path(__file__).parent / "sglang_api_recordings.json").read_text())
SERVICE = "sglang.api.v1.SglangService"


class Replay:
    def __init__(self, recording):
        self.cases = recording["cases"]
        self.controls = {name: b64decode(text) for name, text in recording["controls"].items()}
        self.set_http_port(0)  # The recorded one is nobody's here.
        self.answers = []
        self.requests = []
        self.aborts = []
        self.url = None

    def set_http_port(self, port):
        info = pb.ServerInfo.FromString(self.controls["GetServerInfo"])
        info.port, self.instance_id = port, info.instance_id
        self.controls["GetServerInfo"] = info.SerializeToString()

    def play(self, name):
        self.answers = [b64decode(answer) for answer in self.cases[name]["answers"]]
        return self.cases[name]

    async def generate(self, request, _):
        self.requests.append(pb.Request.FromString(request))
        for answer in self.answers:
            if pb.Item.FromString(answer).error.error.code == 499:
                await until(lambda: self.requests[-1].rid.one in self.aborts)
            yield answer

    def control(self, name):
        async def answer(request, _):
            if name == "Abort":
                self.aborts.append(pb.AbortRequest.FromString(request).rid)
            return self.controls[name]

        return grpc.unary_unary_rpc_method_handler(answer)


@asynccontextmanager
async def replaying(mode):
    replay = Replay(RECORDINGS[mode])
    methods = {name: replay.control(name) for name in replay.controls}
    methods["Generate"] = grpc.unary_stream_rpc_method_handler(replay.generate)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)])
    replay.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        yield replay
    finally:
        await server.stop(None)


@pytest.fixture(params=RECORDINGS)
async def served(request, start, tiny_model):
    cluster = await start(count=0, tokenizer_path=str(tiny_model), retry_initial_backoff_ms=1)
    async with replaying(request.param) as replay:
        await join(cluster, replay)
        yield cluster, replay


@pytest.mark.parametrize("name", ["ids", "logprobs", "scoring", "stop", "regex"])
async def test_the_reply_is_that_of_the_engines_http_server(served, name):
    cluster, replay = served
    case = replay.play(name)
    reply, (_, expected) = await cluster.whole("/generate", case["body"]), case["http"]
    accepted = pb.Request.FromString(b64decode(case["request"]))
    accepted.rid.one = replay.requests[0].rid.one
    assert replay.requests == [accepted]

    ours, theirs = reply["meta_info"], expected["meta_info"]
    assert reply["output_ids"] == expected["output_ids"]
    assert ours["finish_reason"].items() <= theirs["finish_reason"].items()
    keys = {"prompt_tokens", "completion_tokens", "cached_tokens", "weight_version"}
    if case["body"].get("return_logprob"):
        keys |= {"input_token_logprobs", "input_top_logprobs"}
    if name == "logprobs":
        keys |= {"output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs"}
    assert {key: ours[key] for key in keys} == {key: theirs[key] for key in keys}
    assert replay.aborts == []


async def test_a_refusal_is_passed_on_and_not_retried(served):
    cluster, replay = served
    answer = await cluster.post("/generate", replay.play("refusal")["body"])
    assert (answer.status, "regex" in answer.error["message"]) == (400, True)
    assert len(replay.requests) == 1


async def test_an_abort_keeps_the_tokens_so_far(served):
    cluster, replay = served
    body = replay.play("abort")["body"]
    request = asyncio.create_task(cluster.whole("/generate", body))
    await until(lambda: replay.requests)
    await cluster.post("/abort_request", {"rid": body["rid"]})
    reply = await request
    sent = pb.Item.FromString(replay.answers[-2]).frame.meta_info.completion_tokens
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert (len(reply["output_ids"]), len(replay.requests)) == (sent, 1)


async def test_a_stream_that_breaks_off_is_an_error(served):
    cluster, replay = served
    body = replay.play("ids")["body"]
    for answers in [], [b"\xff"]:
        replay.answers = answers
        assert (await cluster.post("/generate", body)).status == 502


async def test_the_limits_are_the_servers_and_the_rest_is_refused_by_name(served):
    cluster, replay = served
    replay.play("ids")
    await cluster.whole("/generate", {"input_ids": [5] * 2042})
    assert replay.requests[0].sampling_params.one.max_new_tokens == 6
    for path, body, field in [
        ("/generate", {"input_ids": [5] * 2043}, "input_ids"),
        ("/generate", {"text": "a", "return_routed_experts": True}, "return_routed_experts"),
        ("/generate", {"text": "a", "lora_path": "red"}, "lora_path"),
        ("/v1/embeddings", {"input": "a"}, "model"),
    ]:
        answer = await cluster.post(path, body)
        assert (answer.status, answer.error["param"]) == (400, field)
    flush = await cluster.post("/flush_cache")
    assert (flush.status, "HTTP port" in flush.text) == (502, True)


async def test_a_chats_sampling_defaults_come_from_the_files(start, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 20}')
    cluster = await start(count=0, tokenizer_path=str(model))
    async with replaying("incremental") as replay:
        await join(cluster, replay)
        replay.play("ids")
        await cluster.whole("/generate", {"text": "a", "sampling_params": {"top_k": 3}})
        replay.play("ids")
        await cluster.whole(CHAT, {"messages": HELLO, "top_k": 3})
    sent = [request.sampling_params.one for request in replay.requests]
    assert [(one.temperature, one.top_k, one.top_p) for one in sent] == [(1, 3, 1), (0.5, 3, 1)]


@pytest.mark.parametrize(
    ("reported", "top_k"),
    [
        ({"sampling_defaults": "model"}, 20),
        ({"sampling_defaults": "openai"}, -1),
        ({"sampling_defaults": "openai", "instance_id": "another server's"}, 20),
    ],
)
async def test_the_flags_that_the_protocol_lacks_come_from_the_http_port(
    start, tiny_model, tmp_path, caplog, reported, top_k
):
    async def server_info(_):
        return web.json_response({"instance_id": replay.instance_id} | reported)

    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"top_k": 20}')
    cluster = await start(count=0, tokenizer_path=str(model))
    app = web.Application()
    app.router.add_get("/server_info", server_info)
    async with replaying("incremental") as replay, TestServer(app) as http:
        replay.set_http_port(http.port)
        await join(cluster, replay)
        replay.play("ids")
        await cluster.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]})
    assert replay.requests[0].sampling_params.one.top_k == top_k
    assert ("--sampling-defaults model" in caplog.text) == ("instance_id" in reported)


async def test_another_model_on_the_port_is_described_anew(served):
    cluster, replay = served
    [member] = cluster.router.registry.members
    replay.controls["GetModelInfo"] = pb.ModelInfo(model_path="other").SerializeToString()
    assert (await member.adapter.describe(member.description)).model_name == "other"


async def test_both_legs_of_a_pair_get_the_same_room(start, tiny_model):
    async with replaying("incremental") as prefill, replaying("incremental") as decode:
        cluster = await start("pair", count=0, tokenizer_path=str(tiny_model))
        for replay, role in (prefill, "prefill"), (decode, "decode"):
            case = replay.play("ids")
            await cluster.post("/workers", {"url": replay.url, "worker_type": role})
        await until(cluster.router.registry.is_ready)
        reply = await cluster.whole("/generate", case["body"])
    assert reply["output_ids"] == case["http"][1]["output_ids"]
    [first], [second] = prefill.requests, decode.requests
    assert first.bootstrap_room.value.one == second.bootstrap_room.value.one > 0
    host, port = second.bootstrap_host.value.one, second.bootstrap_port.value.one
    assert (host, port) == ("127.0.0.1", 8998)


def test_the_schema_shares_no_name_with_sglangs_own():
    assert not pb.DESCRIPTOR.name.startswith("sglang") and not pb.DESCRIPTOR.dependencies
    assert pb.DESCRIPTOR.package.startswith("tokenway.")
