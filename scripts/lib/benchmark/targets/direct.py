"""Sends work straight to the simulators: the baseline for latency, and the replies to expect."""

import asyncio
from collections.abc import Sequence
from itertools import count, cycle
from pathlib import Path

import aiohttp
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from lib.benchmark.exchange import Ask, Content, Recording, Reply
from lib.benchmark.targets.router import RouterTarget
from lib.harness.processes import LOOPBACK, BenchmarkError
from lib.harness.servers import Server
from tokenway.backends.address import Endpoint
from tokenway.backends.transports.http2.transport import Http2Transport
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.messages import prepare_messages

_SERVICE = pb.DESCRIPTOR.services_by_name["SglangScheduler"].full_name


class DirectTarget:
    def __init__(
        self,
        simulators: Sequence[Server],
        model: Path,
        bootstrap_port: int | None,
        chat_template: Path | None = None,
    ) -> None:
        """With a `bootstrap_port`, the simulators are a prefill worker and a decode worker."""
        self._bootstrap_port = bootstrap_port
        # Not grpc.aio: it costs more than a router does, and would hide what the routers add.
        self._transports = [Http2Transport(Endpoint(LOOPBACK, each.port)) for each in simulators]
        self._turns = cycle(self._transports)
        self._request_numbers = count(1)
        self._tokenizer = Tokenizer.load(model)
        named = self._tokenizer.named_tokens
        template = (
            ChatTemplate(chat_template.read_text(), named)
            if chat_template
            else ChatTemplate.find(model, named)
        )
        if template is None:
            raise BenchmarkError(f"{model} has no chat template")
        self._template = template

    async def aclose(self) -> None:
        for transport in self._transports:
            await transport.close()

    async def flush_caches(self) -> None:
        request = common_pb2.FlushCacheRequest(timeout_s=5).SerializeToString()
        for transport in self._transports:
            [(_, answer)] = (await record_call(transport, "FlushCache", request)).pieces
            if not common_pb2.FlushCacheResponse.FromString(answer).success:
                raise BenchmarkError("requests were left running on a simulator")

    def encode(self, ask: Ask) -> bytes:
        number = next(self._request_numbers)
        request = pb.GenerateRequest(
            request_id=f"direct-{number}",
            stream=ask.stream,
            return_logprob=ask.logprobs,
            logprob_start_len=-1,
            top_logprobs_num=ask.top_logprobs,
            sampling_params=pb.SamplingParams(temperature=1, max_new_tokens=ask.output_tokens),
        )
        request.tokenized.input_ids.extend(self._prompt_ids(ask))
        if self._bootstrap_port:
            meeting = request.disaggregated_params
            meeting.bootstrap_host, meeting.bootstrap_port = LOOPBACK, self._bootstrap_port
            meeting.bootstrap_room = number
        encoded: bytes = request.SerializeToString()
        return encoded

    async def send(self, ask: Ask, request: bytes) -> Recording:
        if self._bootstrap_port:
            legs = (record_call(transport, "Generate", request) for transport in self._transports)
            return (await asyncio.gather(*legs))[-1]
        transport = next(self._turns) if ask.worker is None else self._transports[ask.worker]
        return await record_call(transport, "Generate", request)

    def decode(self, ask: Ask, recording: Recording) -> Reply:
        messages = [(at, pb.GenerateResponse.FromString(raw)) for at, raw in recording.pieces]
        *chunks, (ended, last) = messages
        end = last.complete
        streamed = [(at, id_) for at, message in chunks for id_ in message.chunk.token_ids]
        ids = [id_ for _, id_ in streamed] or list(end.output_ids)
        scores = [message.chunk.output_logprobs for _, message in chunks] or [end.output_logprobs]
        rows = [row for each in scores for row in each.top_logprobs]
        content = Content(
            end.prompt_tokens,
            len(ids),
            end.finish_reason,
            self._tokenizer.decode(ids, skip_special_tokens=True),
            [] if ask.is_chat else ids,
            [logprob for each in scores for logprob in each.token_logprobs],
            top_texts=[self._tokenizer.piece(i).decode() for row in rows for i in row.token_ids],
            top_logprobs=[logprob for row in rows for logprob in row.values],
        )
        return Reply(content, [at for at, _ in streamed] or [ended])

    def _prompt_ids(self, ask: Ask) -> list[int]:
        if not isinstance(ask.prompt, str):
            return ask.prompt
        messages = prepare_messages(ask.messages, self._template.habits, Audit())
        text = self._template.render(messages, ask.tools or None)
        return self._tokenizer.encode(text, add_special_tokens=False)


async def open_requests(simulator: Server) -> int:
    """Those that a gRPC simulator says are running or waiting."""
    transport = Http2Transport(Endpoint(LOOPBACK, simulator.port))
    try:
        [(_, answer)] = (await record_call(transport, "GetLoads", b"")).pieces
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


async def record_call(
    transport: Http2Transport, method: str, request: bytes, service: str = _SERVICE
) -> Recording:
    recorder = _Recorder()
    transport.open(f"/{service}/{method}", request, recorder)
    code, details = await recorder.status
    if code is not StatusCode.OK:
        raise BenchmarkError(f"{method} ended with {code.name}: {details}")
    return recorder.recording


class DirectHttpTarget:
    def __init__(self, simulators: Sequence[Server]) -> None:
        self._urls = [each.url for each in simulators]
        self._targets = [RouterTarget(each.port) for each in simulators]
        self._turns = cycle(self._targets)
        self.encode, self.decode = self._targets[0].encode, self._targets[0].decode

    async def aclose(self) -> None:
        for target in self._targets:
            await target.aclose()

    async def flush_caches(self) -> None:
        for url in self._urls:
            async with aiohttp.request("POST", f"{url}/flush_cache?timeout=5") as response:
                if response.status != 200:
                    raise BenchmarkError("requests were left running on a simulator")

    async def send(self, ask: Ask, request: bytes) -> Recording:
        target = next(self._turns) if ask.worker is None else self._targets[ask.worker]
        return await target.send(ask, request)
