"""Chats as agents send them, in which each text is a word of its own, to be found in the prompt."""

import json
import random
from collections.abc import Iterator
from itertools import count
from typing import Any

Json = dict[str, Any]

# System, Developer, User, Assistant, Call, Pair of calls, Tool. `E` is an empty reply. A lower-case
# call has content and reasoning beside it, and a lower-case reply has reasoning.
ORDERS = [
    *("U", "SU", "DU", "SDU", "SSU", "DDUU", "SDSDU", "S", "AU", "SAU", "UU", "UAAU", "UEU"),
    *("SUAU", "SUaU", "SUA", "US", "SUSAU", "SUASU", "SUADUAU", "UAS", "UT", "UAT"),
    *("SUCT", "SUcT", "SUcTaU", "SUPTT", "SUpTTaU", "UCTU", "UCU", "UACT", "UACTAU", "UCCTT"),
    *("SUCTS", "SUCTSCTSAU", "SUPTSTS", "SUCST", "UCUT", "DDUUcTcTaUpTT", "UPT", "UPTTPTT"),
]
ID_STYLES = ("long", "short", "repeated", "missing")
_ROLES = {"S": "system", "D": "developer", "U": "user", "T": "tool"}
_STEPS = ("U", "U", "A", "a", "S", "D", "CT", "cT", "PTT", "pTT", "CTS", "C", "E")


def random_orders(how_many: int) -> list[str]:
    draw = random.Random(0)
    return [
        draw.choice(["", "S", "D", "SD", "DD"]) + "U" + "".join(draw.choices(_STEPS, k=5)) + "U"
        for _ in range(how_many)
    ]


class History:
    """`words` gives, for each word, the field that holds it."""

    def __init__(self, order: str, id_style: str = "long") -> None:
        self.words: dict[str, str] = {}
        self.messages: list[Json] = []
        self._numbers, self._id_style = count(), id_style
        self._unanswered: list[Json] = []
        for letter in order:
            self.messages.append(self._message(letter))

    def word(self, field: str) -> str:
        word = f"word{next(self._numbers)}x"
        self.words[word] = field
        return word

    def _message(self, letter: str) -> Json:
        kind = letter.upper()
        message: Json = {"role": _ROLES.get(kind, "assistant"), "content": None}
        if letter not in "CPE":
            message["content"] = self.word("messages[].content")
        if letter.islower():
            message["reasoning_content"] = self.word("messages[].reasoning_content")
        if kind in "CP":
            message["tool_calls"] = [self._call(index) for index in range(1 + (kind == "P"))]
            self._unanswered = list(message["tool_calls"])
        if kind == "T" and self._id_style != "missing":
            call = self._unanswered.pop(0) if self._unanswered else {"id": "call_of_nobody"}
            message["tool_call_id"] = call["id"]
        return message

    def _call(self, index: int) -> Json:
        arguments = json.dumps({"path": self.word("messages[].tool_calls")})
        ids = {
            "long": {"id": f"call_5e0c71aa{len(self.words):04}"},
            "short": {"id": f"call{len(self.words):05}"},
            "repeated": {"id": f"call_{index}"},
            "missing": {},
        }
        function = {"name": "write-file", "arguments": arguments}
        return {**ids[self._id_style], "type": "function", "function": function}


def odd_tools() -> Iterator[tuple[History, list[Json]]]:
    """Schemas as pydantic, zod and MCP servers write them, one in each request."""
    for index in count():
        history = History("SU")

        def word(history: History = history) -> str:
            return history.word("tools[].function.parameters")

        def record() -> Json:
            return {"type": "object", "properties": {word(): {"type": "string"}}}

        def with_one(parameter: object, **keywords: object) -> Json:
            return {"type": "object", "properties": {word(): parameter}, **keywords}

        schemas = [
            lambda: with_one({"type": "string", "description": word()}),
            lambda: with_one({"type": "string", "enum": [word(), word()]}),
            lambda: with_one({"type": "integer", "enum": [1, 2], "default": 1}),
            lambda: with_one({"type": ["string", "null"], "description": word()}),
            lambda: with_one({"description": word()}),
            lambda: with_one({"const": word()}),
            lambda: with_one(True),
            lambda: with_one({"type": "array"}),
            lambda: with_one(with_one({"type": "string", "description": word()})),
            lambda: with_one({"type": "array", "items": with_one(record())}),
            lambda: with_one({"anyOf": [record(), {"type": "null"}], "default": None}),
            lambda: with_one({"oneOf": [record(), record()], "default": {}}),
            lambda: with_one({"$ref": "#/$defs/Part"}, **{"$defs": {"Part": record()}}),
            lambda: with_one({"type": "object", "additionalProperties": record()}),
            lambda: {"type": "object", "anyOf": [record(), record()]},
            lambda: {"type": "object"},
            dict,
        ]
        if index == len(schemas):
            return
        description = history.word("tools[].function.description")
        function = {"name": "odd", "description": description, "parameters": schemas[index]()}
        yield history, [{"type": "function", "function": function}]
