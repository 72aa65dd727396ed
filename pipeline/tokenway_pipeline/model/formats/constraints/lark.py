"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Collection, Mapping

from tokenway_pipeline.model.formats.constraints.grammar import (
    ConstraintError,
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

_ESCAPE_OR_DELIMITER = re.compile(r"\\.|[/\n]", re.DOTALL)
_IN_LARK_REGEX = {"/": r"\/", "\n": r"\n"}


def lark_grammar(node: Node, special_tokens: Mapping[str, int], markers: Collection[str]) -> str:
    """The special tokens that occur in `markers` may stand in free text, as well as in literals."""
    tokens = {
        text: token_id
        for text, token_id in special_tokens.items()
        if any(text in marker for marker in markers)
    }
    writer = _LarkWriter(tokens)
    start = writer.expression(node)
    rules = [name + definition for definition, name in writer.rules.items()]
    return "\n".join(["%llguidance {}", f"start: {start}", *rules, r"TEXT: /(.|\n)*/", ""])


class _LarkWriter:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        # The name of each rule, by its definition.
        self.rules: dict[str, str] = {}
        self._tokens = {text: f"<[{token_id}]>" for text, token_id in tokens.items()}
        longest_first = sorted(tokens, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split

    def expression(self, node: Node) -> str:
        match node:
            case str():
                return self._literal(node)
            case tuple():
                return " ".join(self.expression(part) for part in flatten(node))
            case Json(schema):
                return self._rule(f"%json {json.dumps(schema, ensure_ascii=False)}")
            case Regex(pattern):
                body = _ESCAPE_OR_DELIMITER.sub(lambda m: _IN_LARK_REGEX.get(m[0], m[0]), pattern)
                return f"/{body}/"
            case Ebnf():
                raise ConstraintError(
                    "ebnf cannot follow this model's reasoning on a worker that uses llguidance: "
                    "turn reasoning off, or use regex or response_format"
                )
            case Until(end, without):
                return f"{self._text_with_tokens([end, *without])} {self._text_through(end)}"
            case FreeText(triggers):
                exits = [
                    f"{self._text_through(t)} {self.expression(triggers[t])}" for t in triggers
                ]
                return f"{self._text_with_tokens(triggers)} ({' | '.join([*exits, 'TEXT'])})"
            case OneOf(options):
                return f"({' | '.join(self.expression(option) for option in options)})"
            case Repeat(body, once):
                return f"({self.expression(body)}){'?' if once else '*'}"

    def _literal(self, text: str) -> str:
        parts = filter(None, self._split(text))
        return " ".join(self._tokens.get(p) or json.dumps(p, ensure_ascii=False) for p in parts)

    def _text_through(self, end: str) -> str:
        before_token, *rest = self._split(end)
        if rest:
            # Free text stops at a special token by itself, and takes in what precedes it.
            return f"TEXT {self._literal(''.join(rest))}"
        return self._rule(f"TEXT {self._literal(before_token)}", "[lazy]")

    def _text_with_tokens(self, ends: Collection[str]) -> str:
        free = [ref for text, ref in self._tokens.items() if not any(text in end for end in ends)]
        return f"(TEXT ({' | '.join(free)}))*" if free else ""

    def _rule(self, body: str, options: str = "") -> str:
        """Equal rules are written once: every trigger leads to the same schemas."""
        return self.rules.setdefault(f"{options}: {body}", f"part_{len(self.rules)}")
