"""grpcio's generated client, with shorthands for building requests and reading streams."""

import asyncio
from dataclasses import dataclass, field

import grpc
import numpy as np
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tokenway.protos import worker_extension_pb2 as ext

PROMPT = [10, 20, 30, 40, 50]


def request(prompt=PROMPT, *, simulator=None, options=None, **fields):
    """`fields` belong to GenerateRequest or to its sampling parameters, `options` to Options."""
    fields = {"request_id": "r", "stream": True, "logprob_start_len": -1} | fields
    sampling = {
        name: fields.pop(name)
        for name in pb.SamplingParams.DESCRIPTOR.fields_by_name
        if name in fields
    }
    if simulator is not None:
        sampling["custom_params"] = {"simulator": simulator}
    stock = pb.GenerateRequest(tokenized={"input_ids": prompt}, sampling_params=sampling, **fields)
    extension = ext.GenerateRequestExtension(options=options)
    return pb.GenerateRequest.FromString(stock.SerializeToString() + extension.SerializeToString())


def room(bootstrap_port, number=7):
    return {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": bootstrap_port,
        "bootstrap_room": number,
    }


@dataclass
class Reply:
    chunks: list
    complete: pb.GenerateComplete | None = None
    error: grpc.aio.AioRpcError | None = None
    outputs: list[ext.Outputs] = field(default_factory=list)
    """The extension of each message."""

    @property
    def masks(self):
        return [mask for outputs in self.outputs for mask in outputs.sampling_masks]

    def rows(self, kind):
        """The first position, and the rows as lists."""
        rows = getattr(self.outputs[-1], kind)
        values = np.frombuffer(rows.data, "<f4" if kind == "hidden_states" else "<i4")
        return rows.start, values.reshape(rows.shape).tolist()

    @property
    def ids(self):
        return [token for chunk in self.chunks for token in chunk.token_ids]

    @property
    def sizes(self):
        return [len(chunk.token_ids) for chunk in self.chunks]

    @property
    def logprobs(self):
        return self.column("token_logprobs")

    @property
    def prompt_logprobs(self):
        entries = self.chunks[0].input_logprobs.token_logprobs
        return [entry.value if entry.HasField("value") else None for entry in entries]

    def column(self, name):
        return [entry for chunk in self.chunks for entry in getattr(chunk.output_logprobs, name)]


async def read_rest(call):
    reply = Reply([])
    try:
        while (message := await call.read()) is not grpc.aio.EOF:
            assert reply.complete is None, "a message came after `complete`"
            extension = ext.GenerateResponseExtension.FromString(message.SerializeToString())
            reply.outputs.append(extension.outputs)
            if message.HasField("chunk"):
                reply.chunks.append(message.chunk)
            else:
                reply.complete = message.complete
    except grpc.aio.AioRpcError as error:
        reply.error = error
    return reply


class Client(SglangSchedulerStub):
    def __init__(self, port):
        self.channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}")
        super().__init__(self.channel)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.channel.close()

    async def attempt(self, *args, **fields):
        return await read_rest(self.Generate(request(*args, **fields)))

    async def generate(self, *args, **fields):
        reply = await self.attempt(*args, **fields)
        if reply.complete is None or reply.error:
            pytest.fail(f"the request did not complete: {reply.error}")
        return reply

    async def refusal(self, *args, **fields):
        reply = await self.attempt(*args, **fields)
        assert reply.error and reply.error.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert not reply.chunks
        return reply.error.details()


async def on_both(prefill, decode, bootstrap_port, *args, **fields):
    """Sends one request to both clients of a pair."""
    fields["disaggregated_params"] = room(bootstrap_port)
    return await asyncio.gather(prefill.attempt(*args, **fields), decode.attempt(*args, **fields))
