"""Parses a template's own rendering of tool calls, which is how its model writes them."""

import json
import os
from collections.abc import Iterable

from template_check.conversations import ASK, NOW, TOOLS, WRITE, Json, calling
from tokenway_pipeline.model.chat_template import ChatTemplate
from tokenway_pipeline.model.formats import CallArguments, CallStart, ModelFormats, OutputParser
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.rendering import render_chat
from tokenway_pipeline.preparation.tools import read_offer
from tokenway_pipeline.protocols.openai import Conversation

Calls = list[tuple[str, Json]]

_CALL_LISTS: list[Calls] = [[WRITE], [NOW], [("write-file", {"path": "12"}), NOW, WRITE]]
# The templates of these formats render one call in a turn.
_SINGLE_CALL_FORMATS = ("llama3", "gpt-oss")


def parse_back(template: ChatTemplate, formats: ModelFormats) -> tuple[int, list[str]]:
    """How many turns came back the same, whole and by the character, and what the others gave."""
    same, faults = 0, []
    is_single = formats.tools is not None and formats.tools.name in _SINGLE_CALL_FORMATS
    for calls in (calls[:1] if is_single else calls for calls in _CALL_LISTS):
        for texts in ({"reasoning_content": "Weigh it.\n\nThen act."}, {"content": "One moment."}):
            prompt = _render(template, [ASK], add_generation_prompt=True)
            whole = _render(template, [ASK, calling(*calls, **texts)], add_generation_prompt=False)
            # A finished turn can lack the think block that the prompt opens.
            shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (these are no paths)
            cut = len(shared) if shared == prompt else _before_marker(shared)
            prompt, output = whole[:cut], whole[cut:]
            results = [_parse(formats, prompt, chunks) for chunks in ([output], output)]
            if results == [calls, calls]:
                same += 1
            else:
                faults.append(f"{output!r} parsed as {results}")
    return same, faults


def _before_marker(text: str) -> int:
    """Two different markers can begin alike, and the cut must not fall inside one."""
    opened = text.rfind("<")
    return opened if opened > text.rfind(">") else len(text)


def _render(template: ChatTemplate, messages: list[Json], **fields: bool) -> str:
    chat = Conversation.model_validate({"messages": messages, "tools": TOOLS, **fields})
    return render_chat(chat, read_offer(chat), template, Audit())


def _parse(formats: ModelFormats, prompt: str, chunks: Iterable[str]) -> Calls | None:
    tools = read_offer(Conversation.model_validate({"messages": [], "tools": TOOLS})).tools
    parser = OutputParser(formats.reasoning, formats.tools, tools, prompt)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish()
    if not parser.calls_complete:
        return None
    names = [piece.name for piece in pieces if isinstance(piece, CallStart)]
    arguments = [""] * len(names)
    for piece in pieces:
        if isinstance(piece, CallArguments):
            arguments[piece.index] += piece.text
    return list(zip(names, map(json.loads, arguments), strict=True))
