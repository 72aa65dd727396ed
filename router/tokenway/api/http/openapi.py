"""The OpenAPI description, made from the table of routes and the request models."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from tokenway.api.http.controls import (
    ENGINE_CALLS,
    AbortBody,
    ContinueBody,
    EngineCallBody,
    PauseBody,
)
from tokenway.api.http.sessions import AGENT_PATHS, SESSION
from tokenway.api.http.workers import WorkerSpec
from tokenway_pipeline.dialects import DIALECTS
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.preparation.schemas import Body
from tokenway_pipeline.sessions.miles import SamplesBody
from tokenway_pipeline.sessions.options import SessionOptions

JSON, EVENTS = "application/json", "text/event-stream"


@dataclass(frozen=True, slots=True)
class Operation:
    summary: str
    bodies: tuple[type[Body], ...] = ()  # any one of them
    media: tuple[str, ...] = (JSON,)
    reply: type[BaseModel] | None = None  # one, or an array of them
    query: tuple[str, ...] = ()
    query_for_body: bool = False  # whether the body's fields may come in the query instead
    error: type[BaseModel] | None = None  # None is `ErrorBody`


def _inference(dialect: Dialect[Any]) -> Operation:
    media = (JSON, EVENTS) if dialect.streams else (JSON,)
    return Operation(
        dialect.summary, dialect.schemas, media, dialect.reply_schema, error=dialect.error_schema
    )


def _control(summary: str, body: type[Body]) -> Operation:
    return Operation(summary, (body,), query_for_body=True)


_ALIVE = Operation("200 while the process runs")
_MODEL_INFO = Operation("One model's limits and weight version", query=("model",))
_ADD_WORKER = _control("Add a worker, and wait until it is routable", WorkerSpec)
_FLUSH = Operation("Flush every worker's prefix cache")
OPERATIONS: dict[str, Operation] = {
    **{f"POST {path}": _inference(dialect) for path, dialect in DIALECTS.items()},
    "GET /": Operation("The status page, which asks for the key", media=("text/html",)),
    "GET /status": Operation("The figures that the status page shows"),
    f"GET /status{SESSION}": Operation("An RL session as the status page shows it"),
    "GET /health": _ALIVE,
    "GET /liveness": _ALIVE,
    "GET /health_generate": Operation("As /readiness, under sglang-router's name"),
    "GET /readiness": Operation("200 once a worker, or a pair, can take a request"),
    "GET /openapi.json": Operation("This description"),
    "GET /v1/responses/{id}": Operation("A stored response"),
    "DELETE /v1/responses/{id}": Operation("Erase a stored response"),
    "GET /v1/responses/{id}/input_items": Operation(
        "The items that a stored response was given", query=("after", "limit", "order")
    ),
    "GET /v1/models": Operation("The served models"),
    "GET /v1/models/{name}": Operation("One served model"),
    "GET /get_model_info": _MODEL_INFO,
    "GET /model_info": _MODEL_INFO,
    "GET /workers": Operation("The workers, and apart from them those that are draining"),
    "POST /workers": _ADD_WORKER,
    "GET /workers/{id}": Operation("One worker, by its id or URL"),
    "DELETE /workers/{id}": Operation(
        "Remove a worker, which finishes its open requests. ?force=true moves them."
    ),
    "GET /list_workers": Operation("The workers' URLs"),
    "POST /add_worker": _ADD_WORKER,
    "POST /remove_worker": _control("Remove a worker by its URL", WorkerSpec),
    "POST /abort_request": _control(
        "Abort requests by their id or its beginning, or all", AbortBody
    ),
    "POST /pause_generation": _control("Make new requests wait in the router", PauseBody),
    "POST /continue_generation": _control("Let the waiting requests go", ContinueBody),
    **{f"POST {path}": _control(text, EngineCallBody) for path, text in ENGINE_CALLS.items()},
    "POST /flush_cache": _FLUSH,
    "GET /flush_cache": _FLUSH,
    "GET /get_loads": Operation("Each worker's load"),
    "GET /engine_metrics": Operation("All workers' Prometheus metrics", media=("text/plain",)),
    "POST /sessions": Operation("Open an RL session", (SessionOptions,)),
    "GET /sessions": Operation("The open sessions"),
    f"GET {SESSION}": Operation("A session's settings, and its turns as a tree"),
    f"DELETE {SESSION}": Operation("End a session, and abort its open turns"),
    f"POST {SESSION}/samples": Operation(
        "A session's trajectories as Miles's training samples",
        (SamplesBody,),
        media=("application/octet-stream",),
    ),
    f"GET {SESSION}/trajectories": Operation(
        "A session's tokens, loss masks and logprobs",
        media=(JSON, "application/octet-stream"),
        query=("format",),
    ),
}
OPERATIONS |= {
    name.replace(" ", f" {SESSION}"): replace(one, summary=f"{one.summary}, in a session")
    for name, one in OPERATIONS.items()
    if name.split()[1].startswith((*AGENT_PATHS, "/v1/models"))
}


Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_KEYS = {
    "serving": "The value of --api-key, or a tenant's key",
    "admin": "The value of --admin-api-key, else of --api-key",
}


class Error(BaseModel):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """An HTTP worker's own error is passed on in whatever shape it has."""

    error: Error


class _Schemas(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> Json:
        """Pydantic writes a bound that follows a validator under its own name for it."""
        written = super().generate_inner(schema)
        for own, standard in (("ge", "minimum"), ("le", "maximum")):
            if own in written:
                written[standard] = written.pop(own)
        return written


@cache
def describe(routes: tuple[tuple[str, str, str, bool], ...]) -> Json:
    """Each route is its method, its path, its group, and whether that group has a key."""
    paths: dict[str, Json] = {}
    for method, pattern, group, has_key in routes:
        path = _PARAMETER.sub(r"{\1}", pattern)
        name = f"{method} {path}"
        paths.setdefault(path, {})[method.lower()] = {
            "operationId": "_".join(re.findall(r"[a-z0-9]+", name.lower())),
            "tags": [group],
            "security": [{f"{group}Bearer": []}, {f"{group}Header": []}] if has_key else [],
            **_operation(OPERATIONS.get(name) or Operation(name), path),
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenway", "version": version("tokenway")},
        "paths": paths,
        "components": {"schemas": _schemas(), "securitySchemes": _security_schemes()},
    }


def _operation(operation: Operation, path: str) -> Json:
    content: Json = {media: {} for media in operation.media}
    if operation.reply:
        one = _ref(operation.reply)
        content[JSON] = {"schema": {"anyOf": [one, {"type": "array", "items": one}]}}
    text = {"type": "string"}
    query = dict.fromkeys(operation.query, text)
    if operation.query_for_body:
        fields = operation.bodies[0].model_json_schema(schema_generator=_Schemas)["properties"]
        # A query has no way to spell a boolean.
        query |= {name: field for name, field in fields.items() if field.get("type") != "boolean"}
    error = _ref(operation.error or ErrorBody)
    described: Json = {
        "summary": operation.summary,
        "parameters": [
            *(
                {"name": name, "in": "path", "required": True, "schema": text}
                for name in _PARAMETER.findall(path)
            ),
            *({"name": name, "in": "query", "schema": schema} for name, schema in query.items()),
        ],
        "responses": {
            "200": {"description": "Success", "content": content},
            "default": {"description": "Failure", "content": {JSON: {"schema": error}}},
        },
    }
    if refs := [_ref(body) for body in operation.bodies]:
        schema = refs[0] if len(refs) == 1 else {"anyOf": refs}
        required = not operation.query_for_body
        described["requestBody"] = {"required": required, "content": {JSON: {"schema": schema}}}
    return described


def _schemas() -> Json:
    models: list[type[BaseModel]] = [ErrorBody]
    models += (m for one in OPERATIONS.values() for m in (*one.bodies, one.reply, one.error) if m)
    _, document = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template=_SCHEMAS + "{model}",
        schema_generator=_Schemas,
    )
    schemas: Json = document["$defs"]
    for body in _descendants(Body):
        if fields := schemas.get(body.__name__, {}).get("properties"):
            for name in body.ENGINE_FIELDS:
                fields.setdefault(
                    name,
                    {"description": "Passed on to an HTTP worker that reads it, else refused."},
                )
            for name in sorted(body.INERT_FIELDS | body.IGNORED_FIELDS):
                fields.setdefault(name, {"description": "Does not affect the output."})
    return schemas


def _descendants(model: type[Body]) -> Iterable[type[Body]]:
    for child in model.__subclasses__():
        yield child
        yield from _descendants(child)


def _security_schemes() -> Json:
    bearer = {"type": "http", "scheme": "bearer"}
    header = {"type": "apiKey", "in": "header", "name": "X-Api-Key"}
    return {
        group + form: {**scheme, "description": description}
        for group, description in _KEYS.items()
        for form, scheme in (("Bearer", bearer), ("Header", header))
    }


def _ref(model: type[BaseModel]) -> Json:
    return {"$ref": _SCHEMAS + model.__name__}
