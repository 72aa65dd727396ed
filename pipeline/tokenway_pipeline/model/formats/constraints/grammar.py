"""The shape of a reply, in terms that xgrammar and llguidance share, and as a structural tag."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenway_pipeline.model.formats.tools import Schema


class ConstraintError(ValueError):
    """The request asks for something that cannot be enforced. The message is for the client."""


@dataclass(frozen=True)
class Json:
    schema: Schema


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Ebnf:
    source: str


@dataclass(frozen=True)
class Until:
    """Any text, up to and with the first `end`."""

    end: str
    without: tuple[str, ...] = ()


@dataclass(frozen=True)
class FreeText:
    """Any text to the end of the reply. After a trigger, only its continuation may follow."""

    triggers: Mapping[str, "Node"]


@dataclass(frozen=True)
class OneOf:
    options: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    """Zero or more times, or at most once."""

    body: "Node"
    once: bool = False


# A string stands for itself, and a tuple for its parts in order.
Node = str | tuple["Node", ...] | Json | Regex | Ebnf | Until | FreeText | OneOf | Repeat


def flatten(node: Node) -> list[Node]:
    """The parts of a sequence, with nested sequences opened and neighbouring strings joined."""
    if not isinstance(node, tuple):
        return [node] if node else []
    parts: list[Node] = []
    for part in (part for child in node for part in flatten(child)):
        if parts and isinstance(part, str) and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def structural_tag(node: Node) -> dict[str, Any]:
    return {"type": "structural_tag", "format": _format(node)}


def _format(node: Node) -> dict[str, Any]:
    match node:
        case str():
            return {"type": "const_string", "value": node}
        case tuple():
            parts = [_format(part) for part in flatten(node)]
            return parts[0] if len(parts) == 1 else {"type": "sequence", "elements": parts}
        case Json(schema):
            return {"type": "json_schema", "json_schema": schema}
        case Regex(pattern):
            return {"type": "regex", "pattern": pattern}
        case Ebnf(source):
            return {"type": "grammar", "grammar": source}
        case Until(end, without):
            text = {"type": "any_text", "excludes": list(without)}
            return {"type": "tag", "begin": "", "content": text, "end": end}
        case FreeText(triggers) if triggers:
            rules = [[trigger, _format(rest)] for trigger, rest in triggers.items()]
            return {"type": "dispatch", "rules": rules, "loop": False}
        case FreeText():
            return {"type": "any_text"}
        case OneOf(options):
            return {"type": "or", "elements": [_format(option) for option in options]}
        case Repeat(body, once):
            return {"type": "optional" if once else "star", "content": _format(body)}
