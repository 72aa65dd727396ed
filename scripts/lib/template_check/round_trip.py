"""Parses a template's own rendering of tool calls, which is how its model writes them."""

from lib.template_check.conversations import NOW, TOOLS, WRITE, Json, calling, say
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.formats import ModelFormats
from tokenway_pipeline.model.formats.learning.probes import (
    PREFIX,
    QUESTION,
    THOUGHT,
    Call,
    Parsed,
    Probes,
    parse_turn,
)
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.rendering import render_chat
from tokenway_pipeline.preparation.tools import read_offer

# The prefix is how the end of the assistant's own text is found.
_TOOLS = [
    {**tool, "function": {**tool["function"], "name": f"{PREFIX}-{tool['function']['name']}"}}
    for tool in TOOLS
]
_WRITE, _NOW = ((f"{PREFIX}-{name}", arguments) for name, arguments in (WRITE, NOW))
_THOUGHT, _CONTENT = f"{THOUGHT}: weigh it.\n\nThen act.", "One moment."


def parse_back(template: ChatTemplate, formats: ModelFormats) -> tuple[int, list[str]]:
    """How many turns came back the same, whole and by the character, and what the others gave.

    A turn holds calls and a thought or a text. All of it must come back, and no markup with it.
    """
    same, faults = 0, [formats.fault] if formats.fault else []
    probes, rules = Probes(template.for_tools), template.for_tools.turn_rules(has_tools=True)
    if not probes.writes_calls or rules is None:
        return 0, ["its calls cannot be rendered"]
    tools = read_offer(Conversation.model_validate({"messages": [], "tools": _TOOLS})).tools
    write = _WRITE if _shows_null(template) else (_WRITE[0], _WRITE[1] | {"extra": {"a": [1]}})
    call_lists = [[write], [_NOW]]
    if rules.shows_parallel_calls:
        call_lists.append([(write[0], {"path": "12"}), _NOW, write])
    for calls in call_lists:
        for thought, content in ((_THOUGHT, ""), ("", _CONTENT)):
            if content and not rules.shows_content_with_calls:
                continue
            whole = _render(template, calls, content=content, reasoning_content=thought or None)
            turn = probes.split(whole, _render(template, []))
            if turn is None:
                faults.append(f"a turn with {len(calls)} calls cannot be rendered")
                continue
            if content and any(stop in turn.output.partition(content)[2] for stop in probes.stops):
                continue  # The template makes two turns of it.
            results = [
                parse_turn(turn, formats.reasoning, formats.tools, tools, by_character=singly)
                for singly in (False, True)
            ]
            shown = [text if text in turn.output else "" for text in (thought, content)]
            # Some templates have only the thought's place for a text beside calls.
            right = [Parsed(*shown, calls), *([Parsed(shown[1], "", calls)] if content else [])]
            if results[0] == results[1] and results[0] in right:
                same += 1
            else:
                faults.append(f"{results[0]} came of {turn.output!r}")
    return same, faults


def _shows_null(template: ChatTemplate) -> bool:
    """No parser can tell null from an empty string, if the template writes them alike."""
    null, empty = (_render(template, [(_WRITE[0], {"tags": [item]})]) for item in (None, ""))
    return null != empty


def _render(template: ChatTemplate, calls: list[Call], **texts: str | None) -> str:
    """The question with a turn of these calls, or with none the prompt for that turn."""
    messages: list[Json] = [say("user", QUESTION), *([calling(*calls, **texts)] if calls else [])]
    fields = {"messages": messages, "tools": _TOOLS, "add_generation_prompt": not calls}
    chat = Conversation.model_validate(fields)
    try:
        return render_chat(chat, read_offer(chat), template, Audit())
    except FieldError:
        return ""
