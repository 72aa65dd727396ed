"""A tool that the request offers, and the types that its schema gives to each argument."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]
Types = frozenset[str]

ANY_TYPE: Types = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
STRING: Types = frozenset({"string"})

_TYPE_OF_VALUE = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_TYPE_IMPLIED_BY = {"properties": "object", "items": "array"}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Schema | None = None
    strict: bool = False
    pattern: str | None = None  # for a strict tool's arguments as JSON text, in place of the schema

    @property
    def shape(self) -> "Shape":
        root = self.parameters or {}
        return Shape(root, [root])

    def types_of(self, argument: str) -> Types:
        return self.shape.member(argument).types


class Shape:
    """All that a tool's schema says of one value among the arguments."""

    def __init__(self, root: Schema, schemas: list[object]) -> None:
        self._root = root
        self._branches = list(_branches(schemas, root))

    @property
    def types(self) -> Types:
        """The JSON types that it may have: all of them, if the schema does not say."""
        types = {name for branch in self._branches for name in _own_types(branch)}
        return ANY_TYPE & types or ANY_TYPE

    @property
    def keys(self) -> list[str]:
        groups = (branch.get("properties") for branch in self._branches)
        return [key for group in groups if isinstance(group, Mapping) for key in group]

    def member(self, key: str) -> "Shape":
        return Shape(self._root, [_schema_of(key, branch) for branch in self._branches])

    def item(self) -> "Shape":
        return Shape(self._root, [branch.get("items") for branch in self._branches])


def _schema_of(argument: str, holder: Schema) -> object:
    properties = holder.get("properties")
    if isinstance(properties, Mapping) and argument in properties:
        return properties[argument]
    return holder.get("additionalProperties")


def _branches(schemas: list[object], root: Schema) -> Iterator[Schema]:
    """The schemas and all that they refer to or combine, once each, since references may loop."""
    waiting, seen = list(schemas), set()
    while waiting:
        branch = waiting.pop()
        if not isinstance(branch, Mapping) or id(branch) in seen:
            continue
        seen.add(id(branch))
        yield branch
        waiting.append(_resolve(branch.get("$ref"), root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _as_list(branch.get(keyword))


def _resolve(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: object = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _own_types(schema: Schema) -> list[str]:
    values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    declared = schema.get("type")
    types = (
        [_TYPE_OF_VALUE.get(type(value), "string") for value in values]
        or [name for name in (declared, *_as_list(declared)) if isinstance(name, str)]
        or [name for keyword, name in _TYPE_IMPLIED_BY.items() if keyword in schema]
    )
    return [*types, "null"] if schema.get("nullable") is True else types


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []
