"""What the OpenAPI description says of each route, beyond its method, path and key."""

from dataclasses import dataclass

from pydantic import BaseModel

from tokenway.api.controls import AbortBody, PauseBody
from tokenway.api.workers import WorkerSpec
from tokenway_pipeline.preparation.prepared import Route
from tokenway_pipeline.protocols.common import Body
from tokenway_pipeline.protocols.embeddings import EmbeddingRequest
from tokenway_pipeline.protocols.generate import GenerateRequest, GenerateResponse
from tokenway_pipeline.protocols.openai import ChatRequest, CompletionRequest
from tokenway_pipeline.protocols.tokens import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
)

JSON, EVENTS = "application/json", "text/event-stream"


class EngineBody(Body):
    """Passed on to an HTTP worker, which knows its other fields."""

    model: str | None = None


@dataclass(frozen=True, slots=True)
class Operation:
    summary: str
    bodies: tuple[type[Body], ...] = ()  # any one of them
    media: tuple[str, ...] = (JSON,)
    reply: type[BaseModel] | None = None  # one, or an array of them
    query: tuple[str, ...] = ()
    query_for_body: bool = False  # whether the body's fields may come in the query instead


def _relayed(summary: str, *media: str) -> Operation:
    return Operation(f"{summary}, on an HTTP worker", (EngineBody,), (JSON, *media))


def _control(summary: str, body: type[Body]) -> Operation:
    return Operation(summary, (body,), query_for_body=True)


_ALIVE = Operation("200 while the process runs")
_MODEL_INFO = Operation("One model's limits and weight version", query=("model",))
_ADD_WORKER = _control("Add a worker, and wait until it is routable", WorkerSpec)
_FLUSH = Operation("Flush every worker's prefix cache")
_POSTS = {
    Route.GENERATE: Operation(
        "Continue a prompt, or a batch", (GenerateRequest,), (JSON, EVENTS), GenerateResponse
    ),
    Route.CHAT: Operation("OpenAI's chat completion", (ChatRequest,), (JSON, EVENTS)),
    Route.COMPLETIONS: Operation("OpenAI's completion", (CompletionRequest,), (JSON, EVENTS)),
    Route.TOKENIZE: Operation(
        "Text or messages to ids", (TokenizeTextRequest, TokenizeChatRequest)
    ),
    Route.DETOKENIZE: Operation("Ids to text", (DetokenizeRequest,)),
    Route.EMBEDDINGS: Operation("OpenAI's embeddings", (EmbeddingRequest,)),
    Route.ENCODE: _relayed("SGLang's embeddings"),
    Route.CLASSIFY: _relayed("Classify"),
    Route.RERANK: _relayed("Rerank"),
    Route.SCORE: _relayed("Score"),
    Route.RESPONSES: _relayed("OpenAI's responses", EVENTS),
    Route.MESSAGES: _relayed("Anthropic's messages", EVENTS),
    Route.COUNT_TOKENS: _relayed("Count the tokens of Anthropic's messages"),
}
OPERATIONS: dict[str, Operation] = {
    **{f"POST {route.value}": operation for route, operation in _POSTS.items()},
    "GET /": Operation("The status page, which asks for the key", media=("text/html",)),
    "GET /status": Operation("The figures that the status page shows"),
    "GET /health": _ALIVE,
    "GET /liveness": _ALIVE,
    "GET /health_generate": Operation("As /readiness, under sglang-router's name"),
    "GET /readiness": Operation("200 once a worker, or a pair, can take a request"),
    "GET /openapi.json": Operation("This description"),
    "GET /v1/models": Operation("The served models"),
    "GET /v1/models/{name}": Operation("One served model"),
    "GET /get_model_info": _MODEL_INFO,
    "GET /model_info": _MODEL_INFO,
    "GET /workers": Operation("The workers"),
    "POST /workers": _ADD_WORKER,
    "GET /workers/{id}": Operation("One worker, by its id or URL"),
    "DELETE /workers/{id}": Operation("Remove a worker, which finishes its open requests"),
    "GET /list_workers": Operation("The workers' URLs"),
    "POST /add_worker": _ADD_WORKER,
    "POST /remove_worker": _control("Remove a worker by its URL", WorkerSpec),
    "POST /abort_request": _control("Abort one request, or all", AbortBody),
    "POST /pause_generation": _control("Make new requests wait in the router", PauseBody),
    "POST /continue_generation": Operation("Let the waiting requests go"),
    "POST /flush_cache": _FLUSH,
    "GET /flush_cache": _FLUSH,
    "GET /get_loads": Operation("Each worker's load"),
    "GET /engine_metrics": Operation("All workers' Prometheus metrics", media=("text/plain",)),
}
