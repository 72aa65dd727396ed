"""Two things that must hold for any template: nothing is lost unsaid, and no reply is refused."""

import json
from collections.abc import Iterator

from lib.template_check.conversations import ASK, NOW, TOOLS, WRITE, Json, calling, say
from lib.template_check.histories import ID_STYLES, ORDERS, History, odd_tools, random_orders
from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.formats import (
    CallArguments,
    CallStart,
    Content,
    ModelFormats,
    OutputParser,
    Reasoning,
)
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.rendering import render_chat
from tokenway_pipeline.preparation.tools import read_offer

_RANDOM_ORDERS = 60
_ODD_ARGUMENTS = ["", " ", "null", "[1]", '"text"', "{'a': 1}", '{"a": "\\ud83d"}', '{"a": "\n']


def requests() -> Iterator[tuple[str, History, list[Json]]]:
    for order in ORDERS + random_orders(_RANDOM_ORDERS):
        has_calls = not set(order).isdisjoint("CcPp")
        for style in ID_STYLES if has_calls and order in ORDERS else ID_STYLES[:1]:
            yield f"{order}, {style} ids, tools", History(order, style), TOOLS
        yield order, History(order), []
    for history, tools in odd_tools():
        yield json.dumps(tools[0]["function"]["parameters"]), history, tools


def check_nothing_lost(template: ChatTemplate) -> tuple[int, int, list[str]]:
    """How many requests are whole in the prompt, how many name what is not, and the others."""
    whole, warned, faults = 0, 0, []
    for name, history, tools in requests():
        try:
            prompt, warnings = render(template, history.messages, tools)
        except FieldError as error:
            faults.append(f"{name}: {error}")
            continue
        lost = {field for word, field in history.words.items() if word not in prompt}
        if unsaid := [field for field in lost if not {field, field.split("[")[0]} & {*warnings}]:
            faults.append(f"{name}: {unsaid} lost without a warning")
        elif false := [f for f, why in warnings.items() if "leaves" in why and f not in lost]:
            faults.append(f"{name}: {false} warned of, though nothing is lost")
        else:
            whole, warned = whole + (not lost), warned + bool(lost)
    return whole, warned, faults


def check_replies_return(template: ChatTemplate, formats: ModelFormats) -> tuple[int, list[str]]:
    """How many of the router's own replies are accepted back as history, and which are not."""
    accepted, faults = 0, []
    for reply in {json.dumps(reply): reply for reply in _replies(template, formats)}.values():
        results = [say("tool", "done", tool_call_id=c["id"]) for c in reply.get("tool_calls", ())]
        try:
            for after in ([ASK], [*results, ASK], results):
                render(template, [ASK, reply, *after], TOOLS)
            accepted += 1
        except FieldError as error:
            faults.append(f"{reply}: {error}")
    return accepted, faults


def render(
    template: ChatTemplate, messages: list[Json], tools: list[Json], **fields: object
) -> tuple[str, dict[str, str]]:
    chat = Conversation.model_validate({"messages": messages, "tools": tools, **fields})
    audit = Audit()
    return render_chat(chat, read_offer(chat), template, audit), audit.warnings


def _replies(template: ChatTemplate, formats: ModelFormats) -> Iterator[Json]:
    """The template's own turns, cut off at each character, parsed and unparsed."""
    for arguments in _ODD_ARGUMENTS:
        yield say("assistant", None, tool_calls=[_call(0, "now", arguments)])
    written = json.dumps(WRITE[1])
    for end in range(len(written)):  # A demanded call is plain JSON, whatever the model.
        yield say("assistant", None, tool_calls=[_call(0, WRITE[0], written[:end])])
    prompt, _ = render(template, [ASK], TOOLS)
    tools = read_offer(Conversation.model_validate({"messages": [], "tools": TOOLS})).tools
    for turn in (
        calling(WRITE, NOW, content="One moment.", reasoning_content="Weigh it."),
        say("assistant", "It is.", reasoning_content="Weigh it."),
    ):
        whole, _ = render(template, [ASK, turn], TOOLS, add_generation_prompt=False)
        cut = next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), None)
        output = whole[len(prompt) if cut is None else cut :][-1000:]
        yield say("assistant", output)
        for end in range(len(output) + 1):
            parser = OutputParser(formats.reasoning, formats.tools, tools, prompt)
            yield _message([*parser.feed(output[:end]), *parser.finish()])


def _message(pieces: list[object]) -> Json:
    content = "".join(piece.text for piece in pieces if isinstance(piece, Content))
    reasoning = "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))
    names = [piece.name for piece in pieces if isinstance(piece, CallStart)]
    arguments = [""] * len(names)
    for piece in pieces:
        if isinstance(piece, CallArguments):
            arguments[piece.index] += piece.text
    calls = [_call(index, *call) for index, call in enumerate(zip(names, arguments, strict=True))]
    return say("assistant", content or None, reasoning_content=reasoning or None, tool_calls=calls)


def _call(index: int, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{index:024}", "type": "function", "function": function}
