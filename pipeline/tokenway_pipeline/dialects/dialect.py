"""The seam between an API and the stages. A request carries its dialect, and they ask that."""

from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.base.json import encode, sse
from tokenway_pipeline.fleet import Pool, Worker
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import Payload
from tokenway_pipeline.preparation.generation import Generation, Task
from tokenway_pipeline.preparation.prepared import Prepared, Request
from tokenway_pipeline.preparation.schemas import Body
from tokenway_pipeline.processing.writers import ReplyWriter
from tokenway_pipeline.relay.preparing import prepare_relay
from tokenway_pipeline.relay.rules import RelayRules

BodyT = TypeVar("BodyT", bound=Body)


class Dialect(Generic[BodyT]):
    """One route's fields, replies and errors.

    By its `task`, a dialect implements `read` and `writer`, or `answer`, or neither. Whatever the
    task, a request goes to an HTTP worker as it is where the router cannot serve it itself.
    """

    path: str
    task: Task
    relay: RelayRules
    schemas: tuple[type[BodyT], ...]  # `read` gets the first
    keep_alive = b": keep-alive\n\n"  # what an idle stream is sent
    history_field: str | None = None  # the list in its JSON that repeats the earlier turns
    quick_relay_bytes = 1 << 20  # A longer body is read on a thread, even if it is only relayed.
    recalls = False  # whether it implements `recall`
    # For the OpenAPI description.
    summary: str
    streams = False
    reply_schema: type[BaseModel] | None = None
    error_schema: type[BaseModel] | None = None  # None is OpenAI's

    async def recall(self, request: Request) -> Request:
        """Reads what the body refers to in the store. The result has a dialect that holds it."""
        raise NotImplementedError

    def decode(self, body: bytes) -> Payload:
        return Payload(body)

    def routing_key(self, payload: Payload) -> str | None:
        """For a request whose headers give none."""
        key = payload.get("prompt_cache_key")
        return key if key and isinstance(key, str) else None

    def read(self, body: BodyT, audit: Audit) -> Generation:
        raise NotImplementedError

    def writer(
        self, body: BodyT, generation: Generation, model: Model, request: Request
    ) -> ReplyWriter[Any]:
        raise NotImplementedError

    def answer(self, fields: dict[str, Any], model: Model, audit: Audit) -> object:
        """The reply, as a value for JSON."""
        raise NotImplementedError

    def error(self, error: TokenwayError, *, in_stream: bool) -> bytes:
        return sse(openai_error(error)) if in_stream else encode(openai_error(error))

    def as_relay(self, request: Request, payload: Payload, pool: Pool) -> Prepared:
        if self.relay.generates or (self.task is Task.EMBED and pool.has_embedder()):
            self.refuse_wrong_task(pool, pool.relay_workers)
        return prepare_relay(request, payload, pool)

    def refuse_wrong_task(self, pool: Pool, workers: list[Worker]) -> None:
        """An engine answers with nonsense, or fails all its requests, when given the other task."""
        embeds = self.task is Task.EMBED
        for worker in workers:
            if worker.profile.embeds is embeds:
                return
        if not pool.workers:  # They left meanwhile, which is for selection to report.
            return
        cause = f"{pool.name!r} is served as an embedding model, which only takes /v1/embeddings"
        if embeds:
            cause = f"{pool.name!r} is served as a generation model, which makes no embeddings"
        raise FieldError("model", cause, code="unsupported_parameter")


def openai_error(error: TokenwayError) -> dict[str, Any]:
    """Most APIs, and the router's other routes, have this shape."""
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": details}
