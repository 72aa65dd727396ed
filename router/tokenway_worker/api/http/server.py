"""The HTTP server, with the routes that run requests and those that control the worker."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from tokenway_worker.api.http.bodies import GenerateBody, read_body
from tokenway_worker.api.http.chat import ChatPrompter, read_chat
from tokenway_worker.api.http.completions import EmbeddingRequest, read_completion
from tokenway_worker.api.http.generate import GenerateShape, refusal_event
from tokenway_worker.api.http.replying import (
    Replier,
    error_object,
    event_stream,
    json_response,
    status_of,
)
from tokenway_worker.api.http.reports import Reports
from tokenway_worker.api.listening import CallLog, cannot_listen, is_authorized, tls_context
from tokenway_worker.core import description
from tokenway_worker.core.worker import Worker
from tokenway_worker.errors import RefusalError, RequestError


class _Abort(Struct):
    rid: str | None = None
    abort_all: bool = False


class _NewVersion(Struct):
    new_version: str
    abort_all_requests: bool = True


class _NewWeights(Struct):
    model_path: str
    weight_version: str | None = None
    abort_all_requests: bool = False


class Routes:
    def __init__(self, worker: Worker, calls: CallLog) -> None:
        self._worker = worker
        self._calls = calls
        self._replier = Replier(worker)
        self._prompter = ChatPrompter(worker.engine.card)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/generate", self._generate),
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._completions),
            web.post("/v1/embeddings", self._embeddings),
            web.post("/abort_request", self._abort),
            web.post("/update_weight_version", self._update_weight_version),
            web.post("/update_weights_from_disk", self._update_weights),
            *(web.route(method, "/flush_cache", self._flush_cache) for method in ("GET", "POST")),
        ]

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = read_body(await self._read(request), GenerateBody)
        shape = GenerateShape(incremental=self._worker.settings.incremental_streaming_output)
        try:
            return await self._replier.reply(request, body, shape)
        except RefusalError as error:
            if body.stream:
                return event_stream(refusal_event(error))
            return json_response({"error": {"message": str(error)}}, 400)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        defaults = self._worker.engine.card.sampling_defaults
        body, shape = read_chat(await self._read(request), self._prompter, defaults)
        self._read_lora(shape.model, body)
        return await self._replier.reply(request, _pinned(body, request), shape)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        body, shape = read_completion(await self._read(request))
        self._read_lora(shape.model, body)
        return await self._replier.reply(request, _pinned(body, request), shape)

    async def _embeddings(self, request: web.Request) -> web.StreamResponse:
        embedding = read_body(await self._read(request), EmbeddingRequest)
        body = embedding.to_generate()
        self._read_lora(embedding.model, body)
        return await self._replier.whole(request, body, embedding)

    def _read_lora(self, model: str, body: GenerateBody) -> None:
        """`base:adapter` outranks `lora_path`. Any other name means the base model."""
        served = description.names(self._worker)["served_model_name"]
        body.lora_path = model.removeprefix(served).partition(":")[2] or body.lora_path

    async def _abort(self, request: web.Request) -> web.Response:
        abort = read_body(await request.read(), _Abort)
        if abort.abort_all or abort.rid:
            prefix = "" if abort.abort_all else abort.rid or ""
            self._calls.aborts.append(prefix)
            # SGLang's scheduler matches by prefix, but its server passes on only an id it knows.
            if abort.abort_all or prefix in self._replier.open_ids:
                self._worker.abort(prefix)
        return web.Response()

    async def _update_weight_version(self, request: web.Request) -> web.Response:
        update = read_body(await request.read(), _NewVersion)
        if update.abort_all_requests:
            self._worker.abort("")
        self._worker.set_weight_version(version := update.new_version)
        message = f"the weight version is {version}"
        return json_response({"success": True, "message": message, "new_version": version})

    async def _update_weights(self, request: web.Request) -> web.Response:
        """As SGLang does, it waits for the running requests, and empties the cache."""
        update, worker = read_body(await self._read(request), _NewWeights), self._worker
        if worker.engine.server_args.get("load_format") != "dummy":
            message = "this engine cannot load other weights; start it anew with them"
            return json_response({"success": False, "message": message}, 400)
        if update.abort_all_requests:
            worker.abort("")
        await worker.flush_cache(None)
        worker.set_weight_version(
            version := update.weight_version or worker.settings.weight_version
        )
        return json_response({"success": True, "message": f"the weight version is {version}"})

    async def _flush_cache(self, request: web.Request) -> web.Response:
        patience = request.query.get("timeout", "0")
        if not patience.replace(".", "", 1).isdecimal():
            raise RefusalError("timeout", "must be a number of seconds")
        if await self._worker.flush_cache(float(patience)):
            return web.Response(text="Cache flushed.\n")
        return web.Response(text="Requests are still running.\n", status=400)

    async def _read(self, request: web.Request) -> bytes:
        raw = await request.read()
        self._calls.bodies.append(raw)
        self._calls.headers.append(request.headers)
        return raw


def _pinned(body: GenerateBody, request: web.Request) -> GenerateBody:
    if (rank := request.headers.get("X-Data-Parallel-Rank")) is not None:
        if not rank.isdecimal():
            raise RefusalError("X-Data-Parallel-Rank", "must be a rank's number")
        body.routed_dp_rank = int(rank)
    return body


logger = logging.getLogger(__name__)

_MAX_BODY_BYTES = 256 << 20
# SGLang's figure, which a router's pool of connections has to cope with.
_IDLE_CONNECTION_SECONDS = 5
_OPEN_PATHS = ("/health", "/metrics")


@asynccontextmanager
async def serve_http(worker: Worker, calls: CallLog) -> AsyncIterator[int]:
    """Gives the port."""
    settings = worker.settings
    tls = tls_context(settings)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open = request.path.startswith(_OPEN_PATHS)
        if not (is_open or is_authorized(request.headers.get("Authorization"), settings)):
            return json_response({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except RequestError as error:
            logger.info("%s ended with %d: %s", request.path, status_of(error), error)
            return json_response(error_object(error), status_of(error))

    app = web.Application(middlewares=[guard], client_max_size=_MAX_BODY_BYTES)
    app.add_routes([*Routes(worker, calls).routes(), *Reports(worker).routes()])
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, keepalive_timeout=_IDLE_CONNECTION_SECONDS
    )
    await runner.setup()
    try:
        site = web.TCPSite(runner, settings.host, settings.port, ssl_context=tls, backlog=4096)
        try:
            await site.start()
        except OSError as error:
            raise cannot_listen(settings.host, settings.port) from error
        yield runner.addresses[0][1]
    finally:
        await _break_connections(runner)
        await runner.cleanup()


async def _break_connections(runner: web.AppRunner) -> None:
    """Left alone, aiohttp would wait for the running requests."""
    for site in runner.sites:
        await site.stop()
    for connection in runner.server.connections if runner.server else ():
        if connection.transport:
            connection.transport.abort()
