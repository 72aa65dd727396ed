"""Sends work straight to the simulators: the baseline for latency, and the replies to expect."""

import asyncio
from collections.abc import Sequence
from itertools import count, cycle
from pathlib import Path

from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from benchmark.errors import BenchmarkError
from benchmark.exchange import Ask, Content, Recording, Reply
from benchmark.processes import LOOPBACK
from benchmark.servers import Server
from tokenway.backends.transports.endpoint import Endpoint
from tokenway.backends.transports.http2.transport import Http2Transport
from tokenway_pipeline.chat_template import ChatTemplate
from tokenway_pipeline.tokenizer import Tokenizer

_SERVICE = pb.DESCRIPTOR.services_by_name["SglangScheduler"].full_name


class DirectTarget:
    def __init__(self, simulators: Sequence[Server], model: Path) -> None:
        # Not grpc.aio: it costs more than a router does, and would hide what the routers add.
        self._transports = [Http2Transport(Endpoint(LOOPBACK, each.port)) for each in simulators]
        self._turns = cycle(self._transports)
        self._request_numbers = count()
        self._tokenizer = Tokenizer.load(model)
        template = ChatTemplate.find(model, self._tokenizer.named_tokens)
        if template is None:
            raise BenchmarkError(f"{model} has no chat template")
        self._template = template

    async def aclose(self) -> None:
        for transport in self._transports:
            await transport.close()

    async def flush_caches(self) -> None:
        request = common_pb2.FlushCacheRequest(timeout_s=5).SerializeToString()
        for transport in self._transports:
            [(_, answer)] = (await _call(transport, "FlushCache", request)).pieces
            if not common_pb2.FlushCacheResponse.FromString(answer).success:
                raise BenchmarkError("requests were left running on a simulator")

    def encode(self, ask: Ask) -> bytes:
        request = pb.GenerateRequest(
            request_id=f"direct-{next(self._request_numbers)}",
            stream=ask.stream,
            return_logprob=ask.logprobs,
            logprob_start_len=-1,
            sampling_params=pb.SamplingParams(temperature=1, max_new_tokens=ask.output_tokens),
        )
        request.tokenized.input_ids.extend(self._prompt_ids(ask))
        encoded: bytes = request.SerializeToString()
        return encoded

    async def send(self, ask: Ask, request: bytes) -> Recording:
        return await _call(next(self._turns), "Generate", request)

    def decode(self, ask: Ask, recording: Recording) -> Reply:
        messages = [(at, pb.GenerateResponse.FromString(raw)) for at, raw in recording.pieces]
        *chunks, (ended, last) = messages
        end = last.complete
        streamed = [(at, id_) for at, message in chunks for id_ in message.chunk.token_ids]
        ids = [id_ for _, id_ in streamed] or list(end.output_ids)
        content = Content(
            end.prompt_tokens,
            len(ids),
            end.finish_reason,
            self._tokenizer.decode(ids, skip_special_tokens=True),
            [] if isinstance(ask.prompt, str) else ids,
            list(end.output_logprobs.token_logprobs),
        )
        return Reply(content, [at for at, _ in streamed] or [ended])

    def _prompt_ids(self, ask: Ask) -> list[int]:
        if not isinstance(ask.prompt, str):
            return ask.prompt
        text = self._template.render([{"role": "user", "content": ask.prompt}])
        return self._tokenizer.encode(text, add_special_tokens=False)


async def open_requests(simulator: Server) -> int:
    """Those that a gRPC simulator says are running or waiting."""
    transport = Http2Transport(Endpoint(LOOPBACK, simulator.port))
    try:
        [(_, answer)] = (await _call(transport, "GetLoads", b"")).pieces
    finally:
        await transport.close()
    return int(pb.GetLoadsResponse.FromString(answer).aggregate.total_reqs)


class _Recorder:
    def __init__(self) -> None:
        self.recording = Recording()
        self.status: asyncio.Future[tuple[StatusCode, str]] = asyncio.Future()

    def on_message(self, message: bytes) -> None:
        self.recording.add(message)

    def on_close(self, code: StatusCode, details: str) -> None:
        if not self.status.cancelled():
            self.status.set_result((code, details))


async def _call(transport: Http2Transport, method: str, request: bytes) -> Recording:
    recorder = _Recorder()
    transport.open(f"/{_SERVICE}/{method}", request, recorder)
    code, details = await recorder.status
    if code is not StatusCode.OK:
        raise BenchmarkError(f"the simulator ended {method} with {code.name}: {details}")
    return recorder.recording
