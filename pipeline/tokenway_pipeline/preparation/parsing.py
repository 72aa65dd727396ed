"""Turns a body into a checked model, or into an error that names the field."""

import codecs
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from tokenway_pipeline import limits
from tokenway_pipeline.errors import FieldError, TokenwayError
from tokenway_pipeline.model import packed_ids

Model = TypeVar("Model", bound=BaseModel)
T = TypeVar("T")
Path = tuple[int | str, ...]

_TOKEN_ID_FIELDS = ("input_ids", "prompt")
_ID_LIST = re.compile(rb'"(?:input_ids|prompt)"\s*:\s*\[')
_LONG_LIST_BYTES = 2048
_VALUE = msgspec.json.Decoder()
_OBJECT = msgspec.json.Decoder(dict[str, Any])
_SHALLOW_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


def as_utf8(body: bytes) -> bytes:
    """Editors and shells on Windows write a byte order mark, and some of them UTF-16."""
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            return body.decode("utf-16").encode()
        except UnicodeError as error:
            raise _bad_body(f"is not valid UTF-16: {error}") from None
    return body.removeprefix(codecs.BOM_UTF8)


def parse_object(body: bytes) -> dict[str, Any]:
    # The parser keeps the GIL, so its work must be bounded before it starts.
    if len(body) > limits.MAX_JSON_VALUES and body.count(b",") > limits.MAX_JSON_VALUES:
        raise TokenwayError(413, f"the request body holds over {limits.MAX_JSON_VALUES} values")
    if len(body) > _LONG_LIST_BYTES and _ID_LIST.search(body):
        fields = {name: _read_field(name, raw, body) for name, raw in split_object(body).items()}
    else:
        fields = _decode(_OBJECT, body)
    if len(body) > _LONG_LIST_BYTES or body.count(b"[") + body.count(b"{") > limits.MAX_NESTING:
        _check_nesting(fields)
    return fields


def split_object(body: bytes) -> dict[str, msgspec.Raw]:
    """The top-level fields, each still as the JSON that the client wrote."""
    return _decode(_SHALLOW_OBJECT, body)


def validate(model: type[Model], fields: dict[str, Any]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise _explain(error, fields) from None


def _read_field(name: str, raw: msgspec.Raw, body: bytes) -> Any:
    is_long_prompt = name in _TOKEN_ID_FIELDS and len(raw) > _LONG_LIST_BYTES
    return (is_long_prompt and packed_ids.from_json(bytes(raw))) or _decode(_VALUE, body, raw)


def _decode(decoder: msgspec.json.Decoder[T], body: bytes, part: msgspec.Raw | None = None) -> T:
    try:
        return decoder.decode(part or body)
    except RecursionError:
        raise _bad_body(f"is nested more than {limits.MAX_NESTING} deep") from None
    except ValueError as error:
        if body.lstrip()[:1] not in (b"{", b""):
            raise _bad_body("must be a JSON object") from None
        raise _bad_body(f"is not valid JSON: {error if body.strip() else 'it is empty'}") from None


def _check_nesting(fields: dict[str, Any]) -> None:
    # Token ids are passed over: they are most of a body, and their schema allows no depth.
    level: list[Any] = [value for name, value in fields.items() if name not in _TOKEN_ID_FIELDS]
    for _ in range(limits.MAX_NESTING):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not level:
            return
    raise _bad_body(f"is nested more than {limits.MAX_NESTING} deep")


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
