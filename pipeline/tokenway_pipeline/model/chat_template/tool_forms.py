"""Gives a tool a form in which its template shows every parameter.

Some templates write a schema out in their own words. They pass over what they do not know, such as
`$ref` or a nested description, or they fail on it. That part of the schema is then added to the
tool's description, as JSON. A tool is tried out once, and the outcome is remembered.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template.habits import BLANK_DETAILS, Habits, Json, Render
from tokenway_pipeline.model.chat_template.message_forms import give_form
from tokenway_pipeline.model.chat_template.sandbox import FixedDict, FixedList

_REMEMBERED_TOOLS = 512
_LONGEST_REMEMBERED = 32_768
_FIRST_MARK = 731_000_000
_DEFINITIONS = ("$defs", "definitions")
_DATA_KEYWORDS = ("default", "examples", "example", "required")
_TYPES = ("string", "integer", "number", "boolean", "array", "object")


@dataclass(frozen=True, slots=True)
class ToolForm:
    function: Json
    omitted: tuple[str, ...] = ()  # the function's fields that the template does not show whole


@dataclass(frozen=True, slots=True)
class ShownTools:
    tools: list[Json]
    omitted: tuple[str, ...]  # as in `ToolForm`, for any of them


class ToolForms:
    def __init__(self, render: Render, habits: Habits) -> None:
        self._render, self._habits = render, habits
        self._question = give_form([{"role": "user", "content": "question"}], habits)
        self._remembered = lru_cache(_REMEMBERED_TOOLS)(self._find)

    def of_all(self, tools: list[Json]) -> ShownTools:
        """As the client wrote them where possible, since most templates print each as JSON."""
        shown, omitted = FixedList(), list[str]()
        for tool in tools:
            form = self._of(tool["function"])
            shown.append(FixedDict(tool, function=FixedDict(form.function)))
            omitted += form.omitted
        return ShownTools(shown, tuple(dict.fromkeys(omitted)))

    def _of(self, function: Json) -> ToolForm:
        function = {key: value for key, value in function.items() if value is not None}
        if self._habits.needs_tool_details:
            function |= {key: blank for key, blank in BLANK_DETAILS.items() if key not in function}
        if self._habits.prints_schemas:
            return ToolForm(function)
        text = json.dumps(function)
        return self._remembered(text) if len(text) <= _LONGEST_REMEMBERED else self._find(text)

    def _find(self, text: str) -> ToolForm:
        function = json.loads(text)
        schema = function.get("parameters", {})
        form = function
        if self._prompt(function) is None:
            form = function | {"parameters": _plain(schema)}
            if self._prompt(form) is None:
                return ToolForm(function)
            unshown = schema
        else:
            unshown = self._unshown(function)
        if not (unshown or function.get("description")):
            return ToolForm(form)
        if str(_FIRST_MARK) not in (self._prompt(form | {"description": str(_FIRST_MARK)}) or ""):
            lost = {"description": function.get("description"), "parameters": unshown}
            return ToolForm(form, tuple(field for field in lost if lost[field]))
        if unshown:
            addition = "Parameters, as a JSON schema: " + json.dumps(unshown, ensure_ascii=False)
            form = form | {"description": f"{form.get('description', '')} {addition}".lstrip()}
        return ToolForm(form)

    def _unshown(self, function: Json) -> Json:
        """The parameters, and the schema's other keywords, of which the prompt lacks something."""
        schema, marker = function.get("parameters", {}), _Marker()
        properties = _properties(schema)
        marked: Json = {}
        marks_of_keyword, marks_of_parameter = {}, {}
        for keyword, value in schema.items():
            if keyword != "properties" or not properties:
                marked |= marker.mark({keyword: value})
                marks_of_keyword[keyword] = marker.take()
        for name, value in properties.items():
            one = marker.mark({"properties": {name: value}})["properties"]
            marked.setdefault("properties", {}).update(one)
            marks_of_parameter[name] = marker.take()
        prompt = self._prompt(function | {"parameters": marked})
        if prompt is None:
            return {}

        def lacking(values: Json, marks: dict[str, list[str]]) -> Json:
            return {k: values[k] for k in marks if not all(mark in prompt for mark in marks[k])}

        # The schema's own description is not a parameter's: most often it repeats the tool's.
        marks_of_keyword.pop("description", None)
        parameters = lacking(properties, marks_of_parameter)
        return ({"properties": parameters} if parameters else {}) | lacking(
            schema, marks_of_keyword
        )

    def _prompt(self, function: Json) -> str | None:
        try:
            return self._render(self._question, [{"type": "function", "function": function}])
        except FieldError:
            return None


class _Marker:
    """Puts a number of its own in place of each name, description and allowed value."""

    def __init__(self) -> None:
        self._numbers = count(_FIRST_MARK)
        self._marks: list[str] = []

    def take(self) -> list[str]:
        marks, self._marks = self._marks, []
        return marks

    def mark(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.mark(entry) for entry in schema]
        if not isinstance(schema, dict):
            return schema
        return {keyword: self._keyword(keyword, value) for keyword, value in schema.items()}

    def _keyword(self, keyword: str, value: Any) -> Any:
        if keyword == "properties" and isinstance(value, dict):
            return {self._value(name or "_"): self.mark(entry) for name, entry in value.items()}
        if keyword in _DEFINITIONS and isinstance(value, dict):
            return {name: self.mark(entry) for name, entry in value.items()}
        if keyword == "enum" and isinstance(value, list):
            return [self._value(entry) for entry in value]
        if keyword in ("description", "const", "$ref"):
            return self._value(value)
        return value if keyword in _DATA_KEYWORDS else self.mark(value)

    def _value(self, value: Any) -> Any:
        if type(value) not in (str, int, float) or value == "":
            return value
        number = next(self._numbers)
        self._marks.append(str(number))
        return str(number) if isinstance(value, str) else number


def _properties(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _plain(schema: Json) -> Json:
    """Each parameter with one type and a description, which any template can write."""
    properties = {name: _plain_parameter(entry) for name, entry in _properties(schema).items()}
    required = schema.get("required")
    names = [name for name in properties if isinstance(required, list) and name in required]
    return {"type": "object", "properties": properties, "required": names}


def _plain_parameter(schema: Any) -> Json:
    schema = schema if isinstance(schema, dict) else {}
    variants = schema.get("anyOf") or schema.get("oneOf")
    kinds: list[object] = []
    for variant in [schema, *(variants if isinstance(variants, list) else ())]:
        if isinstance(variant, dict):
            kind = variant.get("type", "object" if "$ref" in variant else None)
            kinds += kind if isinstance(kind, list) else [kind]
    kind = next((kind for kind in kinds if kind in _TYPES), "string")
    plain = {"type": kind, "description": str(schema.get("description") or "")}
    if kind == "array":
        return plain | {"items": _plain_parameter(schema.get("items"))}
    return plain | ({"additionalProperties": {}} if kind == "object" else {})
