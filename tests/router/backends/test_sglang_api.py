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
from tests.support.routing import join, targets
from tests.support.simulators import until
from tests.support.vision_model import write_vision_model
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
        self.timeouts = []  # For each call to come, the answers that it gets before it times out.
        self.url = None

    def set_http_port(self, port):
        info = pb.ServerInfo.FromString(self.controls["GetServerInfo"])
        info.port, self.instance_id = port, info.instance_id
        self.controls["GetServerInfo"] = info.SerializeToString()

    def play(self, name):
        self.answers = [b64decode(answer) for answer in self.cases[name]["answers"]]
        return self.cases[name]

    async def generate(self, request, context):
        self.requests.append(pb.Request.FromString(request))
        if self.timeouts:
            for answer in self.timeouts.pop(0):
                yield answer
            await asyncio.sleep(0.01)
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "Stream chunk timed out")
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


async def test_a_stop_that_only_the_engine_finds_starts_the_request_again(served):
    cluster, replay = served
    body = replay.play("ids")["body"]
    last = pb.Item.FromString(replay.answers[-1])
    last.frame.meta_info.finish_reason.stop.matched.text = "END"
    replay.answers[-1] = last.SerializeToString()
    await cluster.whole("/generate", {**body, "sampling_params": {"stop": "END"}})
    sent = [request.sampling_params.one for request in replay.requests]
    assert [(list(p.stop.many.items), p.stream_interval > 1) for p in sent] == [
        (["END"], True),
        ([], False),
    ]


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


@pytest.mark.parametrize("roles", [["regular"], ["prefill", "decode"]])
async def test_the_servers_own_timeout_costs_no_retry_and_no_health(start, tiny_model, roles):
    cluster = await start(
        count=0,
        tokenizer_path=str(tiny_model),
        pd_disaggregation=len(roles) > 1,
        disable_retries=True,
        cb_failure_threshold=1,
    )
    async with replaying("incremental") as first, replaying("incremental") as second:
        for replay, role in zip((first, second), roles, strict=False):
            case = replay.play("ids")
            await cluster.post("/workers", {"url": replay.url, "worker_type": role})
        await until(cluster.router.registry.is_ready)
        first.timeouts = [[]] * 60
        second.timeouts = [[]] * 60
        asked = [cluster.whole("/generate", case["body"]) for _ in range(12)]
        replies = await asyncio.gather(*asked)
    assert [reply["output_ids"] for reply in replies] == [case["http"][1]["output_ids"]] * 12
    assert len(first.requests) > 60


async def test_our_limit_for_a_first_token_spans_the_servers_timeouts(start, tiny_model):
    cluster = await start(
        count=0, tokenizer_path=str(tiny_model), first_token_timeout_secs=0.5, disable_retries=True
    )
    async with replaying("incremental") as replay:
        await join(cluster, replay)
        replay.timeouts = [[]] * 1000
        answer = await cluster.post("/generate", replay.play("ids")["body"])
    assert (answer.status, answer.error["message"]) == (504, "the worker sent nothing for 0.5 s")
    assert 1 < len(replay.requests) <= 51


async def test_a_timeout_within_the_output_resumes_it_or_names_the_flag(start, tiny_model):
    cluster = await start(count=0, tokenizer_path=str(tiny_model), disable_retries=True)
    async with replaying("incremental") as replay:
        await join(cluster, replay)
        body = replay.play("ids")["body"]
        said = list(pb.Item.FromString(replay.answers[0]).frame.output_ids.ids)
        replay.timeouts = [replay.answers[:1]] * 2
        reply = await cluster.whole("/generate", body)
        assert list(replay.requests[2].input_ids.one.ids) == body["input_ids"] + said * 2
        assert reply["meta_info"]["resumed"] == 2

        replay.timeouts = [replay.answers[:1]]
        penalised = body | {"sampling_params": {"repetition_penalty": 1.5}}
        answer = await cluster.post("/generate", penalised)
    assert (answer.status, "--grpc-response-timeout-secs" in answer.text) == (504, True)
    assert [target.health.failures for target in targets(cluster)] == [0]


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


@pytest.mark.parametrize("schedules", [True, False])
async def test_a_priority_goes_only_to_a_server_that_schedules_by_it(start, tiny_model, schedules):
    async def server_info(_):
        flags = {
            "enable_priority_scheduling": schedules,
            "schedule_low_priority_values_first": True,
        }
        limits = {"max_running_requests": 64, "attn_dp_size": 2}
        return web.json_response({"instance_id": replay.instance_id} | flags | limits)

    cluster = await start(count=0, tokenizer_path=str(tiny_model))
    app = web.Application()
    app.router.add_get("/server_info", server_info)
    async with replaying("incremental") as replay, TestServer(app) as http:
        replay.set_http_port(http.port)
        await join(cluster, replay)
        await cluster.whole("/generate", replay.play("ids")["body"] | {"priority": -3})
    assert replay.requests[0].priority == (-3 if schedules else 0)
    profile = cluster.router.registry.members[0].worker.profile
    assert (profile.max_running, profile.highest_priority_first) == (32, False)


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


async def test_images_and_cache_keys_are_sent(start, tmp_path):
    """scripts/check_sglang shows that the engine reads these fields."""
    cluster = await start(count=0, tokenizer_path=str(write_vision_model(tmp_path)))
    urls = ["data:image/png;base64,AAAA", "data:image/png;base64,BBBB"]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    body = {"messages": [{"role": "user", "content": parts}], "cache_salt": "s", "extra_key": "k"}
    async with replaying(next(iter(RECORDINGS))) as replay:
        await join(cluster, replay)
        replay.play("ids")
        items = [pb.Item.FromString(answer) for answer in replay.answers]
        for item in items:
            item.frame.meta_info.prompt_tokens = 99
        replay.answers = [item.SerializeToString() for item in items]
        reply = await cluster.whole(CHAT, body)
    [request] = replay.requests
    assert [entry.value.url for entry in request.image_data.many.items] == urls
    assert (request.cache_salt.one, request.extra_key.one) == ("s", "k")
    assert reply["usage"]["prompt_tokens"] == 99
