"""Looks for each text of a chat in its finished prompt.

Probes find the orders of messages that a template cannot show. This finds what it leaves out for
any other reason, such as the reasoning of earlier turns.
"""

import json
import re
from collections.abc import Iterator

from tokenway_pipeline.base.allowance import spend
from tokenway_pipeline.model.chat_template.habits import Json

_NEAR = 16_384  # A text is most often within so many characters of the one before it.
_END = 160  # Of a text that is not there as written, so much of each end is looked for.
_SEARCHED_PER_MICROSECOND = 500  # characters
_ESCAPED = re.compile(r"""["'\\\x00-\x1f]+""")


def find_omissions(messages: list[Json], prompt: str) -> dict[str, int]:
    """For each field of which something is missing, the first message that shows it."""
    omitted: dict[str, int] = {}
    cursor = 0
    for index, message in enumerate(messages):
        is_reply, content = message["role"] == "assistant", message["content"]
        is_plain = not is_reply and isinstance(content, str)
        for field, text in (("content", content),) if is_plain else _texts(message):
            if field in omitted:
                continue
            text = text.strip()
            start = prompt.find(text[:64], cursor, cursor + _NEAR)
            if start >= 0 and prompt.startswith(text, start):
                end = start + len(text)
            elif (end := _find_changed(text, prompt, cursor)) < 0:
                omitted[field] = index
            # Templates write the parts of a reply, and instructions, in orders of their own.
            if end >= 0 and message["role"] in ("user", "tool"):
                cursor = end
    return omitted


def _texts(message: Json) -> Iterator[tuple[str, str]]:
    if isinstance(content := message["content"], str):
        yield "content", content
    else:
        yield from (("content", part["text"]) for part in content if part["type"] == "text")
    if message["role"] != "assistant":
        return
    if isinstance(reasoning := message.get("reasoning_content"), str):
        yield "reasoning_content", reasoning
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"].values()
        for value in (name, *(arguments.values() if isinstance(arguments, dict) else [arguments])):
            if isinstance(value, str):
                yield "tool_calls", value


def _find_changed(text: str, prompt: str, cursor: int) -> int:
    """Where a text ends that the template escaped or moved, or -1."""
    ends = text if len(text) <= 2 * _END else f"{text[:_END]}\n{text[-_END:]}"
    pieces = [piece.strip() for piece in _ESCAPED.split(ends)]
    forms = [pieces] if text.isascii() else [pieces, [json.dumps(p)[1:-1] for p in pieces]]
    for start in (cursor, 0):
        for form in forms:
            end = start
            for piece in form:
                if (found := prompt.find(piece, end)) < 0:
                    break
                end = found + len(piece)
            else:
                spend((_NEAR + end - start) / _SEARCHED_PER_MICROSECOND)
                return end
            spend((len(prompt) - start) / _SEARCHED_PER_MICROSECOND)
    return -1
