"""The shape of a reply, in terms that both xgrammar and llguidance can express."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenway_pipeline.model.formats.tools import Schema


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
