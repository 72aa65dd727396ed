"""JSON schemas for a tool's arguments, and for calls written as plain JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenway_pipeline.model.formats.tools import Schema, Tool

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# Under these keywords stands data, in which `$ref` means nothing.
_DATA_KEYWORDS = {"const", "enum", "default", "examples"}
# Under these, keys are names and not keywords.
_NAMING_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
# These would make a nested schema a document of its own.
_ROOT_KEYWORDS = {"$id", "$schema"}


def arguments_schema(tool: Tool) -> Schema:
    if not tool.parameters:
        return _NO_ARGUMENTS
    if tool.parameters.keys() & {"type", "$ref", "anyOf", "oneOf", "allOf"}:
        return tool.parameters
    return {"type": "object", **tool.parameters}


def calls_schema(tools: Sequence[Tool], *, parallel: bool) -> Schema:
    """One call, or a list of them. Each tool keeps its own `$defs`, so their names cannot clash."""
    definitions, calls = {}, []
    for number, tool in enumerate(tools):
        home = f"#/$defs/tool{number}"
        schema = {k: v for k, v in arguments_schema(tool).items() if k not in _ROOT_KEYWORDS}
        definitions[f"tool{number}"] = _moved(schema, home)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": tool.name}, "arguments": {"$ref": home}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    call = calls[0] if len(calls) == 1 else {"anyOf": calls}
    shape = {"type": "array", "items": call, "minItems": 1} if parallel else call
    return {**shape, "$defs": definitions}


def _moved(schema: Any, home: str) -> Any:
    """A copy whose references still hold once the schema lies at `home`."""
    if isinstance(schema, list):
        return [_moved(item, home) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            copy[keyword] = home + value[1:]
        elif keyword in _NAMING_KEYWORDS and isinstance(value, Mapping):
            copy[keyword] = {name: _moved(member, home) for name, member in value.items()}
        elif keyword not in _DATA_KEYWORDS:
            copy[keyword] = _moved(value, home)
    return copy
