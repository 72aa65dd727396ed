"""Reads a body: whole, into a checked model, or one field at a time. An error names the field."""

import codecs
import gc
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from tokenway_pipeline.base import limits
from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.model import packed_ids

Schema = TypeVar("Schema", bound=BaseModel)
T = TypeVar("T")
Path = tuple[int | str, ...]

_TOKEN_ID_FIELDS = ("input_ids", "prompt")
_ID_LIST = re.compile(rb'"(?:input_ids|prompt)"\s*:\s*\[')
_LONGEST_OPTION_BYTES = 1 << 20
_LONG_LIST_BYTES = 2048
_VALUE = msgspec.json.Decoder()
_OBJECT = msgspec.json.Decoder(dict[str, Any])
_SHALLOW_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Fields:
    """A body's fields, still as JSON. A value of the wrong type is the worker's to refuse."""

    def __init__(self, raw: Mapping[str, msgspec.Raw]) -> None:
        self.raw = raw

    def __getitem__(self, name: str) -> Any:
        raw = self.raw.get(name)
        if raw is None or len(raw) > _LONGEST_OPTION_BYTES:
            return None
        try:
            return msgspec.json.decode(raw)
        except (ValueError, RecursionError):
            return None

    def is_on(self, name: str) -> bool:
        value = self[name]
        return any(value) if isinstance(value, list) else bool(value)

    def is_set(self, name: str) -> bool:
        return name in self.raw and bytes(memoryview(self.raw[name])[:4]) != b"null"

    def items_of(self, name: str) -> list[msgspec.Raw] | None:
        """The prompts of a batch, or None for a single prompt."""
        head = bytes(memoryview(self.raw.get(name, b""))[:256])
        if head[:1] == b"[" and head[1:].lstrip()[:1] in (b"[", b'"'):
            return msgspec.json.decode(self.raw[name], type=list[msgspec.Raw])
        return None


class Payload:
    """A request's body as a JSON object, which is read only as far as someone asks."""

    __slots__ = ("_fields", "_json", "_parsed")

    def __init__(self, body: bytes | dict[str, Any]) -> None:
        """A door that speaks no JSON gives the fields, and they become JSON only for a relay."""
        self._json = as_utf8(body) if isinstance(body, bytes) else None
        self._parsed = None if isinstance(body, bytes) else body
        self._fields: Fields | None = None

    def json(self) -> bytes:
        if self._json is None:
            self._json = encode(self._parsed)
        return self._json

    def parsed(self) -> dict[str, Any]:
        if self._parsed is None:
            self._parsed = parse_object(self.json())
        return self._parsed

    def fields(self) -> Fields:
        if self._fields is None:
            self._fields = Fields(split_object(self.json()))
        return self._fields

    def get(self, name: str) -> Any:
        return self.fields()[name] if self._parsed is None else self._parsed.get(name)

    def with_field(self, name: str, value: object) -> "Payload":
        if self._parsed is None:
            return Payload(encode({**self.fields().raw, name: value}))
        return Payload(self.parsed() | {name: value})

    def count_items(self, name: str) -> int:
        """The prompts of a batch, or 0 for a single prompt."""
        if self._parsed is None:
            return len(self.fields().items_of(name) or ())
        value = self._parsed.get(name)
        return len(value) if type(value) is list and value and type(value[0]) is not int else 0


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


def validate(model: type[Schema], fields: dict[str, Any]) -> Schema:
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
        level = gc.get_referents(*level)  # what its lists and objects hold, with no loop in Python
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
