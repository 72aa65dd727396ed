import json

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from tests.support.clusters import HELLO, control
from tokenway.v1 import inference_pb2 as pb


def generate(tokens=4, *, controls=None, params=(), **fields):
    params = {"max_new_tokens": tokens, **dict(params)}
    if controls:
        params["extra_json"] = json.dumps(control(**controls))
    prompt = {} if {"text", "input_ids"} & fields.keys() else {"input_ids": [5, 6, 7]}
    return ParseDict({**prompt, "sampling_params": params, **fields}, pb.GenerateRequest())


def chat(extra=None, **fields):
    request = pb.ChatRequest(**{"messages": HELLO, **fields})
    request.extra_json = json.dumps(extra) if extra else request.extra_json
    return request


async def add_up(call):
    """The `Reply` that a stream stands for, by the rule in the proto."""
    chunks = [chunk async for chunk in call]
    assert [bool(chunk.id) for chunk in chunks] == [True] + [False] * (len(chunks) - 1)
    assert [i for i, chunk in enumerate(chunks) if chunk.HasField("usage")] == [len(chunks) - 1]
    choices = {}
    for part in (chunk.choice for chunk in chunks if chunk.HasField("choice")):
        total = choices.setdefault(part.index, pb.Choice())
        assert not (total.finish_reason and (part.text or part.finish_reason))
        part.text = total.text + part.text
        part.reasoning_content = total.reasoning_content + part.reasoning_content
        for call_part in part.tool_calls:
            if call_part.index == len(total.tool_calls):
                total.tool_calls.append(call_part)
            else:
                assert not (call_part.id or call_part.name)
                total.tool_calls[call_part.index].arguments += call_part.arguments
        del part.tool_calls[:]
        total.MergeFrom(part)
    return pb.Reply(
        id=chunks[0].id,
        choices=[choices[index] for index in sorted(choices)],
        usage=chunks[-1].usage,
        warnings=[warning for chunk in chunks for warning in chunk.warnings],
    )


def ask(cluster, request, *, stream=False, **options):
    name = "Chat" if isinstance(request, pb.ChatRequest) else "Generate"
    if stream:
        return add_up(getattr(cluster.door, f"{name}Stream")(request, **options))
    return getattr(cluster.door, name)(request, **options)


async def failure(call):
    """The status's name, the details, and the field that the trailers name."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    error = caught.value
    trailers = dict(iter(error.trailing_metadata()))
    return error.code().name, error.details(), trailers.get("x-tokenway-error-param")
