"""Writes a grammar as one of xgrammar's structural tags."""

from typing import Any

from tokenway_pipeline.model.formats.constraints.grammar import (
    Ebnf,
    FreeText,
    Json,
    Node,
    OneOf,
    Regex,
    Repeat,
    Until,
    flatten,
)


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
