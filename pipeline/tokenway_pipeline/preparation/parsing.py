"""Turns a body into a checked model, or into an error that names the field."""

import codecs
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from tokenway_pipeline.errors import FieldError, TokenwayError

Model = TypeVar("Model", bound=BaseModel)
Path = tuple[int | str, ...]


def parse_object(body: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(_as_utf8(body))
    except (ValueError, RecursionError) as error:
        cause = str(error) if body.strip() else "it is empty"
        raise _bad_body(f"is not valid JSON: {cause}") from None
    if not isinstance(fields, dict):
        raise _bad_body("must be a JSON object")
    return fields


def validate(model: type[Model], fields: dict[str, Any]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise _explain(error, fields) from None


def _as_utf8(body: bytes) -> bytes:
    """Editors and shells on Windows write a byte order mark, and some of them UTF-16."""
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return body.decode("utf-16").encode()
    return body.removeprefix(codecs.BOM_UTF8)


def _bad_body(cause: str) -> TokenwayError:
    return TokenwayError(400, f"the request body {cause}", code="invalid_json")


def _explain(error: ValidationError, fields: dict[str, Any]) -> FieldError:
    """A union fails once for each alternative. Report the one that got furthest."""
    problems = [
        (_path_in(fields, problem["loc"], problem["type"] == "missing"), problem["msg"])
        for problem in error.errors(include_url=False, include_input=False)
    ]
    field = problems[0][0][:1]
    path = max((path for path, _ in problems if path[:1] == field), key=_progress)
    causes = dict.fromkeys(cause[0].lower() + cause[1:] for at, cause in problems if at == path)
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return FieldError(name.removeprefix("."), ", or ".join(causes))


def _path_in(value: Any, location: Sequence[int | str], missing: bool) -> Path:
    """Pydantic's location, less the names that it gives to a union's alternatives."""
    path = []
    for step in location:
        is_item = isinstance(step, int) and isinstance(value, list)
        if is_item or (isinstance(value, dict) and step in value):
            value = value[step]
            path.append(step)
    if missing and path[-1:] != [location[-1]]:
        path.append(location[-1])
    return tuple(path)


def _progress(path: Path) -> tuple[int, list[int]]:
    return len(path), [step for step in path if isinstance(step, int)]
