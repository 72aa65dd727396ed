"""Sends work to Tokenway's gRPC door."""

from lib.benchmark.exchange import Ask, Content, Recording, Reply
from lib.benchmark.targets.direct import record_call
from lib.harness.processes import LOOPBACK
from lib.harness.servers import MODEL_NAME
from tokenway.backends.address import Endpoint
from tokenway.backends.transports.http2.transport import Http2Transport
from tokenway.v1 import inference_pb2 as pb

GRPC_DOOR = "grpc"


class GrpcDoorTarget:
    def __init__(self, port: int) -> None:
        self._transport = Http2Transport(Endpoint(LOOPBACK, port))

    async def aclose(self) -> None:
        await self._transport.close()

    def encode(self, ask: Ask) -> bytes:
        if ask.is_chat:
            request = pb.ChatRequest(
                model=MODEL_NAME,
                messages=[pb.Message(**message) for message in ask.messages],
                max_tokens=ask.output_tokens,
                stop=[ask.stop] if ask.stop else [],
            )
        else:
            request = pb.GenerateRequest(
                model=MODEL_NAME,
                input_ids=ask.prompt,
                sampling_params=pb.SamplingParams(max_new_tokens=ask.output_tokens),
                return_logprob=ask.logprobs,
            )
        return request.SerializeToString()

    async def send(self, ask: Ask, request: bytes) -> Recording:
        method = ("Chat" if ask.is_chat else "Generate") + "Stream" * ask.stream
        return await record_call(self._transport, method, request, "tokenway.v1.Inference")

    def decode(self, ask: Ask, recording: Recording) -> Reply:
        if ask.stream:
            chunks = [(at, pb.Chunk.FromString(raw)) for at, raw in recording.pieces]
            choices = [(at, chunk.choice) for at, chunk in chunks if chunk.HasField("choice")]
            usage = chunks[-1][1].usage
        else:
            [(at, raw)] = recording.pieces
            reply = pb.Reply.FromString(raw)
            choices, usage = [(at, choice) for choice in reply.choices], reply.usage
        content = Content(
            usage.prompt_tokens,
            usage.completion_tokens,
            choices[-1][1].finish_reason,
            "".join(choice.text for _, choice in choices),
            [] if ask.is_chat else [id_ for _, choice in choices for id_ in choice.output_ids],
            [value for _, choice in choices for value in choice.output_logprobs.values],
        )
        return Reply(content, [at for at, choice in choices if choice.text])
