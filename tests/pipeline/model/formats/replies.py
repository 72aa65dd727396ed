"""Tools to parse against, and a reply's pieces added up."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenway_pipeline.model.formats import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    CallStart,
    Content,
    OutputParser,
    Reasoning,
    Tool,
)

FORECAST = Tool(
    "forecast",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "hours": {"type": "array", "items": {"type": "integer"}},
        },
    },
)
# One name begins with the other on purpose.
TOOLS = (FORECAST, Tool("forecast_all"))


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: list[list[str]] = field(default_factory=list)
    ids: list[str | None] = field(default_factory=list)
    complete: bool = False

    def add(self, pieces):
        for piece in pieces:
            if isinstance(piece, CallStart):
                assert piece.index == len(self.calls)
                self.calls.append([piece.name, ""])
                self.ids.append(piece.id)
                continue
            assert piece.text
            if isinstance(piece, Content):
                self.content += piece.text
            elif isinstance(piece, Reasoning):
                self.reasoning += piece.text
            else:
                self.calls[piece.index][1] += piece.text
        return self

    @property
    def decoded(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def new_parser(tool_format=None, reasoning=None, *, tools=TOOLS, prompt="", constraint=None):
    return OutputParser(
        REASONING_FORMATS[reasoning] if isinstance(reasoning, str) else reasoning,
        TOOL_FORMATS[tool_format] if isinstance(tool_format, str) else tool_format,
        tools,
        prompt,
        constraint=constraint,
    )


def parse_chunks(chunks: Iterable[str], *formats, cut_off=False, **options) -> Reply:
    parser, reply = new_parser(*formats, **options), Reply()
    for chunk in chunks:
        reply.add(parser.feed(chunk))
    reply.add(parser.finish(cut_off=cut_off))
    reply.complete = parser.calls_complete
    return reply


def parse(text: str, *formats, **options) -> Reply:
    """Parses the text whole and a character at a time, which must agree."""
    reply = parse_chunks([text], *formats, **options)
    assert parse_chunks(text, *formats, **options) == reply
    return reply


def parse_at_every_cut(text: str, *formats, **options) -> Reply:
    reply = parse(text, *formats, **options)
    for at in range(len(text)):
        assert parse_chunks([text[:at], text[at:]], *formats, **options) == reply
    return reply
