"""Puts the Responses API's tools in the one form that models know: a flat list of functions."""

from collections.abc import Iterator, Mapping
from typing import Final, Literal

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.dialects.responses.grammars import UnenforceableError, escaped_pattern
from tokenway_pipeline.dialects.responses.request import Json, objects, text_at
from tokenway_pipeline.preparation.audit import Audit

Kind = Literal["function", "custom", "tool_search"]

# A custom tool takes free text, which the model passes as this argument.
CUSTOM_ARGUMENT = "input"
TOOL_SEARCH: Final = "tool_search"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": "The tool's whole input"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}
_FUNCTION_FIELDS: Mapping[str, tuple[type, str]] = {
    "name": (str, "a string"),
    "description": (str, "a string"),
    "parameters": (dict, "a JSON schema, as an object"),
    "strict": (bool, "true or false"),
}
_MAX_GRAMMARS = 16
_GRAMMAR_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}


class ClientTool(Record):
    """A tool that the client runs, under the client's names for it."""

    kind: Kind
    name: str
    namespace: str | None = None
    field: str = ""  # where the request defines it
    function: Json = {}  # as chat would have it  # noqa: RUF012
    grammar: tuple[str, str] | None = None  # its syntax and definition


def flat_name(name: str, namespace: str | None) -> str:
    """Not joined with a dot, which has a meaning of its own in several formats of calls."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """The tools of one request, by the names that the model knows."""

    def __init__(self, audit: Audit) -> None:
        self.tools: dict[str, ClientTool] = {}
        self._audit = audit

    def add(self, entries: object, field: str) -> list[str]:
        """Gives their flat names. A later list's definition replaces an earlier one's."""
        added: dict[str, ClientTool] = {}
        for tool in self._read_all(entries, field, None):
            name = tool.function["name"]
            if name in added:
                raise FieldError(f"{tool.field}.name", f"{name[:80]!r} is given twice")
            added[name] = tool
        self.tools |= added
        return list(added)

    def as_functions(self) -> list[Json]:
        return [{"type": "function", "function": tool.function} for tool in self.tools.values()]

    def argument_patterns(self) -> dict[str, str]:
        """For the custom tools whose grammars can be enforced."""
        patterns = {}
        grammars = [(name, tool, tool.grammar) for name, tool in self.tools.items() if tool.grammar]
        for count, (name, tool, grammar) in enumerate(grammars):
            try:
                if count >= _MAX_GRAMMARS:
                    raise UnenforceableError(f"only the first {_MAX_GRAMMARS} grammars are")
                text = escaped_pattern(*grammar)
                patterns[name] = rf'\{{ ?"{CUSTOM_ARGUMENT}": ?"{text}" ?\}}'
            except UnenforceableError as error:
                cause = f"shown to the model, but not enforced: {error}"
                self._audit.warn(f"{tool.field}.format", cause)
        return patterns

    def called(self, name: str) -> ClientTool:
        """Models also write a namespaced name with a dot, or without its namespace."""
        if tool := self.tools.get(name) or self.tools.get(name.replace(".", "__")):
            return tool
        alike = [tool for tool in self.tools.values() if tool.name == name]
        return alike[0] if len(alike) == 1 else ClientTool("function", name)

    def read_choice(self, choice: str | Json) -> str | Json:
        """`tool_choice`, as chat would have it."""
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools":
            names = self._chosen(choice, "tool_choice")
            if not names:
                cause = "demands a tool that only its provider can run"
                raise FieldError("tool_choice", cause, code="unsupported_parameter")
            return _named(names[0]) if len(names) == 1 else _allowing(names, "required")
        mode = choice.get("mode") or "auto"
        if mode not in ("none", "auto", "required"):
            raise FieldError("tool_choice.mode", "must be none, auto or required")
        names = [
            name
            for at, entry in objects(choice.get("tools"), "tool_choice.tools")
            for name in self._chosen(entry, at)
        ]
        if mode == "required" and not names:
            cause = "demands a call, but allows no tool that the client runs"
            raise FieldError("tool_choice", cause, code="unsupported_parameter")
        return _allowing(names, mode) if names and mode != "none" else "none"

    def _chosen(self, entry: Json, field: str) -> list[str]:
        """Empty for a hosted tool."""
        kind = text_at(entry, "type", field)
        if kind == TOOL_SEARCH:
            return [name for name, tool in self.tools.items() if tool.kind == kind]
        if kind not in ("function", "custom", "namespace"):
            return []
        name = text_at(entry, "name", field)
        if kind == "namespace":
            names = [flat for flat, tool in self.tools.items() if tool.namespace == name]
        else:
            tool = self.called(flat_name(name, text_at(entry, "namespace", field, "")))
            names = [tool.function["name"]] if tool.function else []
        if not names:
            raise FieldError(field, f"names {name[:80]!r}, which is not among the tools")
        return names

    def _read_all(self, entries: object, field: str, holder: Json | None) -> Iterator[ClientTool]:
        for at, entry in objects(entries, field):
            kind = text_at(entry, "type", at, "function")
            if kind == "namespace" and holder is None:
                _name(entry, at)
                text_at(entry, "description", at, "")
                yield from self._read_all(entry.get("tools"), f"{at}.tools", entry)
            elif kind == "namespace":
                raise FieldError(f"{at}.type", "a namespace cannot hold another")
            elif kind in ("function", "custom"):
                yield _read_tool(entry, at, holder or {})
            elif kind == TOOL_SEARCH and entry.get("execution") == "client":
                function = _function(entry | {"name": TOOL_SEARCH}, at)
                yield ClientTool(TOOL_SEARCH, TOOL_SEARCH, None, at, function)
            else:
                cause = f"{kind[:40]!r} is left out, since only its provider can run it"
                self._audit.warn(at, cause)


def _read_tool(entry: Json, field: str, holder: Json) -> ClientTool:
    if "function" in entry and "name" not in entry:
        raise FieldError(f"{field}.name", "is required: only chat puts it inside `function`")
    name, namespace = _name(entry, field), holder.get("name")
    function = _function(entry, field) | {"name": flat_name(name, namespace)}
    descriptions, grammar = [holder.get("description"), function.get("description")], None
    is_custom = entry.get("type") == "custom"
    if is_custom:
        function["parameters"] = _CUSTOM_PARAMETERS
        if grammar := _read_grammar(entry.get("format"), f"{field}.format"):
            kind, definition = _GRAMMAR_NAMES[grammar[0]], grammar[1].strip("\n")
            descriptions.append(
                f"The text in `{CUSTOM_ARGUMENT}` follows this {kind}:\n{definition}"
            )
    if any(descriptions):
        function["description"] = "\n\n".join(filter(None, descriptions))
    return ClientTool(
        "custom" if is_custom else "function", name, namespace, field, function, grammar
    )


def _function(entry: Json, field: str) -> Json:
    """In the client's own order of keys, as in chat."""
    function = {k: v for k, v in entry.items() if k in _FUNCTION_FIELDS and v is not None}
    for key, value in function.items():
        kind, in_words = _FUNCTION_FIELDS[key]
        if not isinstance(value, kind):
            raise FieldError(f"{field}.{key}", f"must be {in_words}")
    return function


def _read_grammar(given: object, field: str) -> tuple[str, str] | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(text)}:
            return syntax, text
    raise FieldError(field, "must be of type text, or a lark or regex grammar with a definition")


def _name(entry: Json, field: str) -> str:
    if name := text_at(entry, "name", field):
        return name
    raise FieldError(f"{field}.name", "must not be empty")


def _named(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _allowing(names: list[str], mode: str) -> Json:
    allowed = {"mode": mode, "tools": list(map(_named, names))}
    return {"type": "allowed_tools", "allowed_tools": allowed}
