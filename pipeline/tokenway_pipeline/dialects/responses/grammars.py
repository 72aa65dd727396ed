"""Turns a custom tool's grammar into a regular expression that a worker can enforce.

A model writes a custom tool's input as a JSON string, so the expression is over the escaped text.
A schema's `pattern` will not do: llguidance applies that before escaping, and xgrammar after.
Lark's rules are written out in place, which works for any grammar that is not recursive.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, pairwise

from tokenway_pipeline.base.allowance import spend

_MAX_GRAMMAR_CHARS = 16_000
_MAX_PATTERN_CHARS = 200_000
# Each takes a fifth of a millisecond to write out.
_MAX_SETS = 500
_SET_OR_CODE = re.compile(r'\[|\\[xu]|"\s*\.\.')
_END_OF_UNICODE = 0x110000

_REGEX_TOKEN = re.compile(
    r"""(?P<open>\((?:\?:|\?P?<\w+>|(?!\?)))
    | (?P<repeat>[*+?]|\{\d+(?:,\d*)?\})\??
    | (?P<structure>[|)])
    | (?P<character>\[\^?\]?(?:\\.|[^\[\]\\&~]|&(?!&)|~(?!~)|\[(?![:^]))*\]
        | \\x[0-9a-fA-F]{2} | \\u[0-9a-fA-F]{4} | \\[dDsSwWnrtfv\W_] | [^\\\[(^$])
    | (?P<anchor>\A\^|\$\Z)
    | (?P<other>.{1,8})""",
    re.VERBOSE | re.DOTALL,
)
_HEX_ESCAPE = re.compile(r"\\[xuU]([0-9a-fA-F]{2})([0-9a-fA-F]{2})?([0-9a-fA-F]{4})?")
_STRING = r'"(?:\\.|[^"\\\n])*"'
_LARK_TOKEN = re.compile(
    rf"""(?P<blank>\s+|//[^\n]*|\#[^\n]*|->[ ]*\w+)
    | %import[ ]+common\.(?P<common>\w+)(?:[ ]*->[ ]*(?P<alias>\w+))?
    | %import[ ]+common[ ]*\((?P<commons>[\w, ]+)\)
    | (?P<rule>\w+)(?:\.-?\d+)?[ ]*:
    | (?P<prefix>[?!](?=\w+(?:\.-?\d+)?[ ]*:))
    | (?P<first>{_STRING})[ ]*\.\.[ ]*(?P<last>{_STRING})
    | (?P<string>{_STRING})(?P<any_case>i\b)?
    | /(?P<regex>(?:\\.|[^/\\\n])+)/(?P<flags>[is]*)(?!\w)
    | ~[ ]*(?P<least>\d+)(?:[ ]*\.\.[ ]*(?P<most>\d+))?
    | (?P<sign>[()\[\]|*+?]|\{{\d+(?:,\d*)?\}})
    | (?P<name>\w+)
    | (?P<other>\S+)""",
    re.VERBOSE,
)
_SIGNS = {"(": "(?:(?:", ")": "))", "[": "(?:(?:", "]": ")?)"}
_DECIMAL = r"(?:\d+\.\d*|\.\d+)"
_FLOAT = rf"(?:\d+[eE][+-]?\d+|{_DECIMAL}(?:[eE][+-]?\d+)?)"
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": r"\d",
    "HEXDIGIT": r"[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": rf"[+-]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?(?:{_FLOAT}|\d+)",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "ESCAPED_STRING": _STRING,
}


class UnenforceableError(ValueError):
    """The message says what in the grammar stands in the way."""


@lru_cache(maxsize=64)
def escaped_pattern(syntax: str, definition: str) -> str:
    """Matches what stands between a JSON string's quotes, if its text fits the grammar."""
    spend(math.inf)
    if len(definition) > _MAX_GRAMMAR_CHARS:
        raise UnenforceableError(f"it is longer than {_MAX_GRAMMAR_CHARS} characters")
    if len(_SET_OR_CODE.findall(definition)) > _MAX_SETS:
        raise UnenforceableError(f"it has over {_MAX_SETS} sets of characters")
    try:
        pattern = _from_regex(definition) if syntax == "regex" else _Lark(definition).rule("start")
        # The structure alone, since compiling the whole would take long.
        re.compile(re.sub(r"(?:\[[^\]]*\]|\\u005c)+", "a", pattern))
    except (re.error, json.JSONDecodeError, OverflowError, RecursionError):
        raise UnenforceableError("its syntax is not understood") from None
    return pattern


class _Lark:
    def __init__(self, definition: str) -> None:
        self._bodies: dict[str, list[re.Match[str]]] = {}
        self._patterns: dict[str, str] = {}
        body: list[re.Match[str]] = []
        for token in _LARK_TOKEN.finditer(definition):
            if token["other"]:
                raise UnenforceableError(f"it uses {token[0][:20]}")
            if token["rule"]:
                body = self._bodies[token["rule"]] = []
            elif names := token["common"] or token["commons"]:
                for name in _COMMON.keys() & re.findall(r"\w+", names):
                    self._patterns[token["alias"] or name] = _from_regex(_COMMON[name])
            elif not (token["blank"] or token["prefix"]):
                body.append(token)

    def rule(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._bodies:
                raise UnenforceableError(f"it does not define {name[:40]}")
            self._patterns[name] = ""
            self._patterns[name] = _joined(map(self._spell, self._bodies[name]))
        if not self._patterns[name]:
            raise UnenforceableError(f"its rule {name[:40]} is recursive")
        return self._patterns[name]

    def _spell(self, token: re.Match[str]) -> str:
        if token["name"]:
            return self.rule(token["name"])
        if token["regex"]:
            return _from_regex(token["regex"], token["flags"])
        if token["string"]:
            return _from_regex(_quoted(token["string"]), token["any_case"] or "")
        if token["first"]:
            return _from_regex(f"[{_quoted(token['first'])}-{_quoted(token['last'])}]")
        if token["least"]:
            return f"{{{token['least']},{token['most'] or token['least']}}}"
        return _SIGNS.get(token[0], token[0])


def _quoted(string: str) -> str:
    return re.escape(str(json.loads(string, strict=False)))


def _from_regex(regex: str, flags: str = "") -> str:
    def spell(token: re.Match[str]) -> str:
        if token["other"]:
            raise UnenforceableError(f"a regular expression in it uses {token[0]}")
        if token["character"]:
            return _character(token[0], flags)
        return "(?:" if token["open"] else token["repeat"] or token["structure"] or ""

    return _joined(map(spell, _REGEX_TOKEN.finditer(regex)))


def _joined(parts: Iterator[str]) -> str:
    pattern = ""
    for part in parts:
        pattern += part
        if len(pattern) > _MAX_PATTERN_CHARS:
            raise UnenforceableError("it is too large once its rules are written out")
    return f"(?:{pattern})"


@lru_cache(maxsize=1024)
def _character(regex: str, flags: str) -> str:
    """One character of a set, written plainly or as the escape that JSON demands."""
    if len(regex) == 1 and not regex.isascii():
        return f"[{_literal(ord(regex))}]"
    holds = re.compile(f"(?a{flags}){regex}").fullmatch
    # Beyond ASCII, the set can only begin or end at a character that the expression names.
    named = {*map(ord, regex)}
    for digits in _HEX_ESCAPE.findall(regex):
        named |= {int("".join(digits[:count]), 16) for count in (1, 2, 3)}
    edges = {*range(129), *named, *(code + 1 for code in named)}
    stretches = pairwise([*sorted(e for e in edges if e < _END_OF_UNICODE), _END_OF_UNICODE])
    escaped = [*map(chr, range(32)), '"', "\\"]
    sides: dict[bool, str] = {True: "", False: ""}
    is_plain = False
    for is_plain, run in groupby(
        stretches, lambda stretch: chr(stretch[0]) not in escaped and bool(holds(chr(stretch[0])))
    ):
        bounds = [edge for stretch in run for edge in stretch]
        sides[is_plain] += "-".join(map(_literal, dict.fromkeys([bounds[0], bounds[-1] - 1])))
    options = [f"[^{sides[False]}]" if is_plain else f"[{sides[True]}]"] if sides[True] else []
    # Of the control characters, text has only those with a short escape.
    letters = [json.dumps(char)[2] for char in '"\\\b\f\n\r\t' if holds(char)]
    if letters:
        options.append(rf"\u005c[{''.join(_literal(ord(letter)) for letter in letters)}]")
    if not options:
        raise UnenforceableError("it demands a control character")
    return f"(?:{'|'.join(options)})" if letters else options[0]


def _literal(code: int) -> str:
    """xgrammar would take a following letter for part of a hexadecimal escape with an x."""
    if 0xD800 <= code < 0xE000:
        raise UnenforceableError("it names half a surrogate pair")
    return chr(code) if code > 127 or chr(code).isalnum() else rf"\u{code:04x}"
