"""The calls of `SglangScheduler`, and the server around them."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as pb_grpc

from tokenway.fleet.hub import has_vocabulary
from tokenway_worker.api.grpc import reports
from tokenway_worker.api.grpc.reports import archive_chunks
from tokenway_worker.api.grpc.requests import read_embed_job, read_job
from tokenway_worker.api.grpc.responses import responses, write_batch
from tokenway_worker.api.listening import CallLog, bind_server, grpc_credentials, is_authorized
from tokenway_worker.core.description import LoadMeter
from tokenway_worker.core.outputs import embedding_of
from tokenway_worker.core.worker import Health, Worker
from tokenway_worker.errors import RequestError, SimulatedCrash, SimulatedTruncation
from tokenway_worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_SERVICE = pb.DESCRIPTOR.services_by_name["SglangScheduler"].full_name


class _StandardHealth(health.aio.HealthServicer):
    def __init__(self, own: Health) -> None:
        super().__init__()
        self._own = own

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> Any:
        if await self._own.check():
            return await super().Check(request, context)
        return health_pb2.HealthCheckResponse(status="NOT_SERVING")


@asynccontextmanager
async def _ending_with_status(request_id: str, context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        logger.info("request %s ended with %s: %s", request_id, error.code.name, error)
        await context.abort(error.code, str(error))
    except SimulatedTruncation:
        logger.info("request %s is cut short on purpose", request_id)
    except SimulatedCrash:
        logger.warning("exiting on purpose during request %s", request_id)
        time.sleep(0.1)  # gRPC's own threads may not have sent the last message yet.
        os._exit(1)


class Servicer(pb_grpc.SglangSchedulerServicer):
    def __init__(self, worker: Worker, calls: CallLog) -> None:
        self._calls = calls
        self._worker = worker
        self._load_meter = LoadMeter(worker)

    async def add_to(self, server: grpc.aio.Server) -> None:
        """Registers these calls, and the standard health service."""
        pb_grpc.add_SglangSchedulerServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        standard_health = _StandardHealth(self._worker.health)
        await standard_health.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(standard_health, server)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        self._calls.requests.append(request)
        self._calls.headers.append(dict(context.invocation_metadata() or ()))
        logger.debug("request %s", request.request_id)
        settings, card = self._worker.settings, self._worker.engine.card
        async with _ending_with_status(request.request_id, context):
            with self._worker.generate(read_job(request, settings, card)) as generation:
                async for response in responses(generation, settings, request):
                    await context.write(response)

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        settings, card = self._worker.settings, self._worker.engine.card
        if card.is_generation:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "embeddings need --is-embedding")
        response = pb.EmbedResponse()
        async with _ending_with_status(request.request_id, context):
            with self._worker.generate(read_embed_job(request, settings, card)) as generation:
                await generation.outcome()
                response.embedding.extend(embedding_of(generation.collect_extras()).tolist())
                response.embedding_dim = len(response.embedding)
                response.prompt_tokens = len(generation.job.prompt)
        return response

    async def ListLoadedLoRAAdapters(
        self, request: object, context: Context
    ) -> pb.ListLoadedLoRAAdaptersResponse:
        if self._worker.settings.stock_protocol:
            await self._unimplemented(request, context)
        return reports.loras(self._worker)

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        self._calls.aborts.append(request.request_id)
        self._worker.abort(request.request_id)
        # SGLang reports success whether or not it knew the id.
        return pb.AbortResponse(success=True)

    async def HealthCheck(self, request: object, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=await self._worker.health.check())

    async def GetModelInfo(self, request: object, context: Context) -> pb.GetModelInfoResponse:
        return reports.model_info(self._worker)

    async def GetServerInfo(self, request: object, context: Context) -> pb.GetServerInfoResponse:
        return reports.server_info(self._worker)

    async def GetLoads(self, request: pb.GetLoadsRequest, context: Context) -> pb.GetLoadsResponse:
        rank = request.dp_rank if request.HasField("dp_rank") else None
        try:
            return reports.loads(self._load_meter.read(rank))
        except RequestError as error:
            await context.abort(error.code, str(error))

    async def SubscribeKvEvents(
        self, request: common_pb2.SubscribeKvEventsRequest, context: Context
    ) -> None:
        if (events := self._worker.engine.kv_events) is None:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "KV events need --kv-events")
        if request.start_sequence_number:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "no history is kept; start from 0")
        with events.subscribe() as batches:
            await context.send_initial_metadata(())
            events_sent = 0
            while batch := await batches.get():
                await context.write(write_batch(batch, first_event_id=events_sent + 1))
                events_sent += len(batch.events)
        await context.abort(grpc.StatusCode.DATA_LOSS, "events were lost; start again from 0")

    async def FlushCache(
        self, request: common_pb2.FlushCacheRequest, context: Context
    ) -> common_pb2.FlushCacheResponse:
        flushed = await self._worker.flush_cache(request.timeout_s)
        message = "the cache is empty" if flushed else "requests are still running"
        return common_pb2.FlushCacheResponse(success=flushed, message=message)

    async def GetTokenizer(
        self, request: object, context: Context
    ) -> AsyncIterator[common_pb2.GetTokenizerChunk]:
        folder = self._worker.engine.card.tokenizer_folder
        if folder is None or not has_vocabulary(folder):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this worker has no tokenizer")
        for chunk in await asyncio.to_thread(archive_chunks, folder):
            yield chunk

    async def _unimplemented(self, request: object, context: Context) -> None:
        """The inherited methods give the same status, but log a traceback for each call."""
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this worker does not have this call")

    StartProfile = StopProfile = LoadLoRAAdapter = UnloadLoRAAdapter = _unimplemented


@asynccontextmanager
async def serve_grpc(worker: Worker, calls: CallLog) -> AsyncIterator[int]:
    """Gives the port."""
    settings = worker.settings
    guards = [_KeyGuard(settings)] if settings.api_key else []
    server, port = bind_server(settings.host, settings.port, grpc_credentials(settings), guards)
    await Servicer(worker, calls).add_to(server)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(None)


class _KeyGuard(grpc.aio.ServerInterceptor):
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if is_authorized(dict(details.invocation_metadata).get("authorization"), self._settings):
            return await continuation(details)
        return grpc.unary_stream_rpc_method_handler(_refuse)


async def _refuse(_request: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the API key is missing or wrong")
