"""Learns which orders of messages a template shows whole, by rendering each at load.

An order is spelled with a letter for each message: System, Developer, User, Assistant, Call (an
assistant's message with one call), Pair (with two), and Tool.
"""

import json
from dataclasses import dataclass
from itertools import product

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template.habits import PROBE_NAME, Habits, Json, Render
from tokenway_pipeline.model.chat_template.message_forms import give_form

LONGEST_OPENING = 3  # A template that shows so many instructions in a row shows any number.
_ROLES = {"S": "system", "D": "developer", "U": "user", "T": "tool"}
# The orders that must all hold for a message, `?`, to stay where it is. `call` stands for an
# assistant's message whose results are still to come.
_PLACES = {
    "user": ("U?", "SU?AU", "U??"),
    "assistant": ("UA?U", "SUA?UAU"),
    "tool": ("UCT?", "SUCT?CT?"),
    "call": ("UC?T", "UPT?T", "UCT?", "SUCT?CT?"),
}


@dataclass(frozen=True, slots=True)
class TurnRules:
    openings: frozenset[tuple[str, ...]]  # the runs of instructions that may come first
    keeps_opening_after: frozenset[str]  # by the last message's role
    in_place: frozenset[tuple[str, str]]  # a key of `_PLACES`, and the role that may come there

    shows_calls: bool
    asks_for_call_tags: bool  # Its prompt tells the model to write `<tool_call>`.
    shows_results: bool
    shows_stray_results: bool  # which follow no call
    shows_parallel_calls: bool
    shows_calls_apart: bool  # each in a message of its own, with all results after the last
    shows_repeated_call_ids: bool
    shows_content_with_calls: bool
    shows_reasoning_with_calls: bool  # in earlier turns too

    takes_no_user: bool
    takes_assistant_first: bool
    takes_two_users: bool
    takes_two_assistants: bool
    takes_reply_before_call: bool
    takes_reply_after_call: bool
    takes_replies_around_call: bool
    needs_reply_after: frozenset[str]  # `call` or `tool`, before the user may speak


def observe_turn_rules(
    render: Render, habits: Habits, tools: list[Json] | None
) -> TurnRules | None:
    """None for a template that does not show even a plain chat, so that no order would help."""

    def prompt_of(messages: list[Json]) -> str:
        try:
            return render(give_form(messages, habits), tools)
        except FieldError:
            return ""

    def positions(order: str, *, same_ids: bool = False, beside_call: str = "") -> list[int]:
        messages, texts = _chat(order, habits, same_ids, beside_call)
        prompt = prompt_of(messages)
        return [prompt.find(text) for text in texts]

    def shows(order: str, *, same_ids: bool = False, beside_call: str = "") -> bool:
        return -1 not in positions(order, same_ids=same_ids, beside_call=beside_call)

    def stays(order: str, letter: str) -> bool:
        if not (has_calls or "T" not in order):
            order = order.replace("C", "A").replace("P", "A")
        if not has_pairs:
            order = order.replace("PT", "C")
        if ("system",) not in openings:
            order = order.removeprefix("S")
        found = positions(order.replace("?", letter))
        later = found[order.startswith("S") :]
        return -1 not in found and later == sorted(later)

    if not shows("UAU"):
        return None
    runs = ["".join(run) for n in range(LONGEST_OPENING) for run in product("SD", repeat=n + 1)]
    openings = frozenset(tuple(map(_ROLES.__getitem__, run)) for run in runs if shows(run + "U"))
    has_calls = positions("UCT")[1] >= 0
    has_pairs = shows("UPTT")
    result = "CT" if has_calls else "AT"
    endings = {"user": "SUAU", "assistant": "SUA", "tool": "SU" + result}
    return TurnRules(
        openings=openings,
        keeps_opening_after=frozenset(role for role in endings if positions(endings[role])[0] >= 0),
        in_place=frozenset(
            (place, _ROLES[letter])
            for place, letter in [*product(_PLACES, "SD"), ("call", "U")]
            if all(stays(order, letter) for order in _PLACES[place])
        ),
        shows_calls=has_calls,
        asks_for_call_tags="</tool_call>" in prompt_of(_chat("U", habits, False, "")[0]),
        shows_results=shows("U" + result),
        shows_stray_results=shows("UAT") and shows("UT"),
        shows_parallel_calls=has_pairs,
        shows_calls_apart=shows("UCCTT"),
        shows_repeated_call_ids=shows("UPTTPTT", same_ids=True) or not shows("UPTTPTT"),
        shows_content_with_calls=shows("UCT", beside_call="content"),
        shows_reasoning_with_calls=shows("UCTAU", beside_call="reasoning_content"),
        takes_no_user=shows("S") or ("system",) not in openings,
        takes_assistant_first=shows("AU"),
        takes_two_users=shows("UU") and shows("UAUU"),
        takes_two_assistants=shows("UAAU"),
        takes_reply_before_call=shows("UACT"),
        takes_reply_after_call=shows("UCAU") or not shows("UCUAU"),
        takes_replies_around_call=shows("UACTAU"),
        needs_reply_after=frozenset(
            place
            for place, order in (("call", "UC"), ("tool", "U" + result))
            if not shows(order + "U") and shows(order + "AU")
        ),
    )


def _chat(
    order: str, habits: Habits, same_ids: bool, beside_call: str
) -> tuple[list[Json], list[str]]:
    """The messages, and the texts that they hold."""
    messages: list[Json] = []
    texts: list[str] = []
    unanswered: list[str] = []

    def text() -> str:
        texts.append(f"probe_text_{len(texts)}_")
        return texts[-1]

    def call(index: int) -> Json:
        unanswered.append(f"probe{index if same_ids else len(texts):04}")
        arguments = {"probe_key": text()}
        given = json.dumps(arguments) if habits.wants_arguments_as_text else arguments
        function = {"name": PROBE_NAME, "arguments": given}
        return {"id": unanswered[-1], "type": "function", "function": function}

    for letter in order:
        message: Json = {"role": _ROLES.get(letter, "assistant"), "content": ""}
        if letter in "CP":
            message["tool_calls"] = [call(index) for index in range(1 + (letter == "P"))]
            if beside_call:
                message[beside_call] = text()
        else:
            message["content"] = text()
        if letter == "T":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "probe9999"
        messages.append(message)
    return messages, texts
