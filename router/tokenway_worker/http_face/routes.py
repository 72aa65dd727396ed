"""The routes that run requests, and those that control the worker."""

from aiohttp import web
from msgspec import Struct

from tokenway_worker import description
from tokenway_worker.call_log import CallLog
from tokenway_worker.errors import RefusalError
from tokenway_worker.http_face.bodies import GenerateBody, read_body
from tokenway_worker.http_face.chat import read_chat
from tokenway_worker.http_face.chat_prompt import ChatPrompter
from tokenway_worker.http_face.completions import read_completion
from tokenway_worker.http_face.embeddings import EmbeddingRequest
from tokenway_worker.http_face.generate import GenerateShape, refusal_event
from tokenway_worker.http_face.replying import Replier, event_stream, json_response
from tokenway_worker.worker import Worker


class _Abort(Struct):
    rid: str | None = None
    abort_all: bool = False


class _NewVersion(Struct):
    new_version: str
    abort_all_requests: bool = True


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
