"""A gRPC server with vLLM's service and its habits, over a model that is a formula.

scripts/check_vllm holds the router to vLLM's own code.
"""

import asyncio
import json
import zlib
from contextlib import asynccontextmanager

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import vllm_engine_pb2_grpc as services

from tests.support.tiny_model import EOS_ID

CONTEXT = 512
IMAGE_TOKENS = 10
# The likeliest tokens at every position, none of which is ever sampled.
LIKELIEST = list(range(3, 33))


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(67 + zlib.crc32(repr(tokens).encode()) % 26)
    return tokens[len(prompt) :]


def logprob_of(token):
    return -token / 4


class VllmWorker(services.VllmEngineServicer):
    def __init__(self, model, embeds, server_info):
        self.url = self.port = None
        self.requests = []
        self.aborts = []
        self.running = {}  # by id, an event that is set by an abort
        self.flushes = 0
        self.image_tokens = IMAGE_TOKENS
        # After this many tokens it waits for an abort, or ends with the status or finish reason.
        self.trouble_after = None
        self.trouble = "hang"
        self._model = str(model)
        self._embeds = embeds
        self._server_info = server_info

    def transfer_params(self):
        return json.loads(self.requests[-1].kv_transfer_params_json or "null")

    async def Generate(self, request, context):
        self.requests.append(request)
        params, prompt = request.sampling_params, list(request.tokenized.input_ids)
        most = params.max_tokens if params.HasField("max_tokens") else CONTEXT - len(prompt)
        if not 1 <= most >= params.min_tokens or params.logprobs > 20:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "invalid sampling parameters")
        transfer = self.transfer_params() or {}
        cached = len(prompt) if transfer.get("do_remote_prefill") else 1
        expanded = len(prompt) + len(request.media_refs.items) * (self.image_tokens - 1)
        if expanded > CONTEXT:
            refusal = f"{expanded} tokens is longer than the maximum model length of {CONTEXT}."
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, refusal)
        aborted = self.running[request.request_id] = asyncio.Event()
        reason, last = "length", []
        try:
            for count, token in enumerate(continuation(prompt, most)):
                if count == self.trouble_after:
                    reason, last = await self._have_trouble(aborted, context), []
                    break
                last = [token]
                chunk = _chunk(request, token, cached, first=not count)
                chunk.prompt_tokens = expanded
                yield pb.GenerateResponse(chunk=chunk)
                if token in params.stop_token_ids:
                    reason = "stop"
                    break
        finally:
            del self.running[request.request_id]
        complete = pb.GenerateComplete(
            output_ids=last, completion_tokens=len(last), cached_tokens=cached, finish_reason=reason
        )
        if transfer.get("do_remote_decode") and "transfer_id" not in transfer:
            handoff = {"do_remote_prefill": True, "remote_request_id": request.request_id}
            complete.kv_transfer_params_json = json.dumps(handoff)
        yield pb.GenerateResponse(complete=complete)

    async def Embed(self, request, _):
        ids = list(request.tokenized.input_ids)
        return pb.EmbedResponse(embedding=continuation(ids, 4), prompt_tokens=len(ids))

    async def _have_trouble(self, aborted, context):
        if isinstance(self.trouble, grpc.StatusCode):
            await context.abort(self.trouble, "the engine is dead")
        if self.trouble != "hang":
            return self.trouble
        await aborted.wait()
        return "abort"

    async def Abort(self, request, _):
        self.aborts += request.request_ids
        for request_id in self.running.keys() & set(request.request_ids):
            self.running[request_id].set()
        return pb.AbortResponse()

    async def HealthCheck(self, *_):
        return pb.HealthCheckResponse(healthy=True)

    async def GetModelInfo(self, *_):
        return pb.GetModelInfoResponse(
            model_path=self._model,
            is_generation=not self._embeds,
            max_context_length=CONTEXT,
            max_req_input_len=CONTEXT,
            eos_token_ids=[EOS_ID],
            default_sampling_params_json='{"top_p":0.5}',
        )

    async def GetServerInfo(self, *_):
        return pb.GetServerInfoResponse(**self._server_info)

    async def GetLoads(self, *_):
        load = pb.SchedulerLoad(num_used_tokens=7, max_total_num_tokens=4096)
        return pb.GetLoadsResponse(loads=[load])

    async def FlushCache(self, *_):
        self.flushes += 1
        return common_pb2.FlushCacheResponse(success=True)


def _chunk(request, token, cached, *, first):
    params = request.sampling_params
    chunk = pb.GenerateStreamChunk(token_ids=[token], completion_tokens=1, cached_tokens=cached)
    if params.HasField("logprobs"):
        chunk.output_logprobs.token_ids.append(token)
        chunk.output_logprobs.token_logprobs.append(logprob_of(token))
        _add_row(chunk.output_logprobs, token, params.logprobs)
    if params.HasField("prompt_logprobs") and first:
        for position, scored in enumerate(request.tokenized.input_ids):
            chunk.input_logprobs.token_ids.append(scored)
            chunk.input_logprobs.token_logprobs.add(value=logprob_of(scored) if position else None)
            _add_row(chunk.input_logprobs, scored if position else None, params.prompt_logprobs)
    return chunk


def _add_row(columns, token, width):
    if width:
        ids = [] if token is None else list(dict.fromkeys([token, *LIKELIEST]))[:width]
        columns.top_logprobs.add(token_ids=ids, values=map(logprob_of, ids))


@asynccontextmanager
async def vllm_worker(model, port=0, *, embeds=False, **server_info):
    worker, server = VllmWorker(model, embeds, server_info), grpc.aio.server()
    services.add_VllmEngineServicer_to_server(worker, server)
    worker.port = server.add_insecure_port(f"127.0.0.1:{port}")
    worker.url = f"grpc://127.0.0.1:{worker.port}"
    await server.start()
    try:
        yield worker
    finally:
        await server.stop(None)
