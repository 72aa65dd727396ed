"""What becomes of a request's fields."""

import math

import pytest
from google.protobuf.descriptor import FieldDescriptor

from tests.router.api.grpc.support import ask, chat, failure, generate
from tests.support.simulators import Fault
from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.dialects.openai.schemas import ChatRequest
from tokenway_pipeline.dialects.sglang.schemas import GenerateRequest, SamplingParams

WRONG = [
    (pb.GenerateRequest(), "text"),
    (generate(input_ids=[10**9]), "input_ids"),
    (generate(-2), "sampling_params.max_new_tokens"),
    (generate(params={"top_p": 2}), "sampling_params.top_p"),
    (generate(params={"n": 0}), "sampling_params.n"),
    (generate(params={"temperature": "NaN"}), "sampling_params.temperature"),
    (generate(params={"extra_json": '{"max_new_tokens": 1}'}), "sampling_params.max_new_tokens"),
    (generate(extra_json="{"), "extra_json"),
    (generate(extra_json="[]"), "extra_json"),
    (generate(extra_json='{"stream": true}'), "stream"),
    (generate(extra_json='{"return_flat_raw_top_logprobs": 1}'), "return_flat_raw_top_logprobs"),
    (generate(extra_json='{"image_data": "x"}'), "image_data"),
    (generate(return_hidden_states="some"), "return_hidden_states"),
    (generate(lora_path="unknown"), "lora_path"),
    (pb.ChatRequest(), "messages"),
    (chat(messages=[{"role": "robot", "content": ""}]), "messages[0].role"),
    (chat(messages=[{"role": "user"}]), "messages[0].content"),
    (chat(logit_bias={5: -math.inf}), "logit_bias"),
    (chat(tools=[{}]), "tools[0].name"),
    (chat(tools=[{"name": "f", "parameters_json": "{'a': 1}"}]), "tools[0].parameters_json"),
    (chat(tool_choice={"name": "f"}), "tool_choice"),
    (chat(json_schema=""), "json_schema"),
    (chat({"response_format": {"type": "text"}}, json_schema="{}"), "json_schema"),
    (chat(return_hidden_states="all"), "return_hidden_states"),
]


async def test_a_wrong_field_is_named_and_reaches_no_worker(open_door):
    cluster = await open_door()
    for request, field in WRONG:
        for stream in (False, True):
            status, details, param = await failure(ask(cluster, request, stream=stream))
            assert (status, param, details.partition(": ")[0]) == ("INVALID_ARGUMENT", field, field)
    assert not cluster.worker.requests
    garbled = cluster.channel.unary_unary("/tokenway.v1.Inference/Chat")(b"\xff")
    assert (await failure(garbled))[0] == "INVALID_ARGUMENT"


async def test_a_large_request_is_served_unless_it_would_swell(open_door):
    cluster = await open_door()
    request = chat({"user": "u" * 600_000}, max_tokens=1, temperature=0.5, logit_bias={5: 1})
    assert (await ask(cluster, request)).usage.completion_tokens == 1
    call = cluster.channel.unary_unary("/tokenway.v1.Inference/Chat")
    data = request.SerializeToString()
    for garbled in (data[:-1], data + b"\xff" * 11, data + b"\x07", data + b"\xfa" * 8 + b"\1\0"):
        assert (await failure(call(garbled)))[0] == "INVALID_ARGUMENT"
    calls = pb.Message.FromString(b"\x2a\x00" * 300_000)
    for request in (chat(messages=[calls]), pb.GenerateRequest(input_ids=bytes(4_000_001))):
        assert (await failure(ask(cluster, request)))[0] == "RESOURCE_EXHAUSTED"


async def test_unset_is_not_zero(open_door):
    cluster = await open_door()
    await ask(cluster, pb.GenerateRequest(text="Hi"))
    await ask(cluster, generate(0, params={"temperature": 0, "logit_bias": {"5": -1.5}}))
    await ask(cluster, generate(-1, controls={"script": [5]}))
    unset, zero, endless = (request.sampling_params for request in cluster.worker.requests)
    assert (unset.temperature, unset.max_new_tokens) == (1, 128)
    assert (zero.temperature, zero.max_new_tokens, dict(zero.logit_bias)) == (0, 0, {"5": -1.5})
    assert not endless.HasField("max_new_tokens")


async def test_unknown_fields_are_warned_of(open_door):
    cluster = await open_door()
    request = chat({"colour": "red"}, max_tokens=1)
    request.messages[0].MergeFromString(b"\xb8\x06\x01")  # Field 103, from a newer client.
    for stream in (False, True):
        warnings = (await ask(cluster, request, stream=stream)).warnings
        assert [warning.partition(":")[0] for warning in warnings] == ["messages[0].#103", "colour"]


async def test_metadata_serves_as_headers(open_door):
    cluster = await open_door(count=3, sim={"protocol": "http"}, policy="manual")
    metadata = [("x-smg-routing-key", "episode"), ("x-request-id", "abc"), ("x-y-bin", b"\xff")]
    for _ in range(4):
        call = ask(cluster, generate(), metadata=metadata)
        await call
        assert (await call.initial_metadata())["x-request-id"] == "abc"
    assert sorted(len(worker.bodies) for worker in cluster.workers) == [0, 0, 4]


async def test_a_workers_refusal_keeps_its_words(open_door, protocol):
    cluster = await open_door(sim={"protocol": protocol})
    message = "nø " * 500
    cluster.worker.settings.faults = [Fault("refuse", code="INVALID_ARGUMENT", message=message)]
    for request in (generate(), chat()):
        for stream in (False, True):
            status, details, _ = await failure(ask(cluster, request, stream=stream))
            assert (status, message[:300] in details) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize(
    ("message", "model"),
    [
        (pb.GenerateRequest, GenerateRequest),
        (pb.SamplingParams, SamplingParams),
        (pb.ChatRequest, ChatRequest),
    ],
)
def test_each_field_is_one_of_the_http_body(message, model):
    names = {field.name.removesuffix("_json") for field in message.DESCRIPTOR.fields}
    assert names - model.model_fields.keys() - (model.INERT_FIELDS & {"priority"}) == {"extra"}
    for field in message.DESCRIPTOR.fields:
        if not field.has_presence and field.type != FieldDescriptor.TYPE_STRING:
            default = model.model_fields[field.name].get_default(call_default_factory=True)
            assert not default or field.name == "messages", f"{field.name} needs presence"
