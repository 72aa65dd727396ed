"""The OpenAPI description, made from the table of routes and the request models."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from tokenway.api.operations import JSON, OPERATIONS, Operation
from tokenway_pipeline.protocols.common import Body

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_KEYS = {
    "serving": "The value of --api-key",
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
            "default": {"description": "Failure", "content": {JSON: {"schema": _ref(ErrorBody)}}},
        },
    }
    if refs := [_ref(body) for body in operation.bodies]:
        schema = refs[0] if len(refs) == 1 else {"anyOf": refs}
        required = not operation.query_for_body
        described["requestBody"] = {"required": required, "content": {JSON: {"schema": schema}}}
    return described


def _schemas() -> Json:
    models: list[type[BaseModel]] = [ErrorBody]
    models += (m for one in OPERATIONS.values() for m in (*one.bodies, one.reply) if m)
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
