"""One choice of a chat completion whose text is split into reasoning, content and tool calls."""

from typing import Any

import msgspec

from tokenway_pipeline.engine import Finish
from tokenway_pipeline.model.formats import (
    CallArguments,
    CallStart,
    Content,
    OutputParser,
    Piece,
    Reasoning,
    make_call_id,
)
from tokenway_pipeline.preparation.prepared import Parsing, Sample
from tokenway_pipeline.processing.chat import ChatChoice
from tokenway_pipeline.processing.choice import encode
from tokenway_pipeline.processing.openai import Envelope

_PROSE_FIELDS = {Reasoning: "reasoning_content", Content: "content"}


def open_parser(parsing: Parsing) -> OutputParser:
    return OutputParser(
        parsing.reasoning,
        parsing.tool_format,
        parsing.tools,
        parsing.prompt_tail,
        constraint=parsing.constraint,
    )


def call_id(start: CallStart, parsing: Parsing) -> str:
    earlier = parsing.earlier_calls + start.index
    return start.id or make_call_id(parsing.tool_format, start.name, earlier)


class ParsedChatChoice(ChatChoice):
    def __init__(self, sample: Sample, envelope: Envelope, parsing: Parsing) -> None:
        super().__init__(sample, envelope)
        self._parsing = parsing
        self._parser = open_parser(parsing)
        # The bytes around a piece's text in its event: by its kind, or by its call's index.
        self._frames: dict[type | int, tuple[bytes, bytes]] = {}

    def close(self, finish: Finish) -> None:
        super().close(finish)
        self._texts.append("")  # The parser gets a last turn, for what it holds back.

    def _text_events(self, text: str) -> bytes:
        events = b""
        for piece in self._parse(text):
            if isinstance(piece, CallStart):
                events += self._event(self._delta([piece]))
                continue
            key = piece.index if isinstance(piece, CallArguments) else type(piece)
            before, after = self._frames.get(key) or self._add_frame(key, piece)
            events += b"".join((before, encode(piece.text), after))
        return events

    def _take_delta(self) -> dict[str, Any]:
        return self._delta(self._parse(self._take_text()))

    def _take_message(self) -> dict[str, Any]:
        message = self._take_delta()
        for call in message.get("tool_calls", ()):
            del call["index"]
        is_only_calls = "tool_calls" in message and not self._parsing.always_has_content
        return {"content": None if is_only_calls else "", **message}

    def _ending(self) -> dict[str, Any]:
        if self.finish and self.finish.reason == "stop" and self._parser.calls_complete:
            return {"finish_reason": "tool_calls", "matched_stop": None}
        return super()._ending()

    def _parse(self, text: str) -> list[Piece]:
        pieces = self._parser.feed(text)
        return pieces if self.finish is None else pieces + self._parser.finish()

    def _add_frame(
        self, key: type | int, piece: Content | Reasoning | CallArguments
    ) -> tuple[bytes, bytes]:
        blank = msgspec.structs.replace(piece, text="")
        before, _, after = self._event(self._delta([blank])).rpartition(b'""')
        frame = self._frames[key] = (before, after)
        return frame

    def _delta(self, pieces: list[Piece]) -> dict[str, Any]:
        """The parser has joined neighbours of one kind, so the pieces are few."""
        delta: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        for piece in pieces:
            if isinstance(piece, CallStart):
                calls[piece.index] = self._new_call(piece)
            elif isinstance(piece, CallArguments):
                blank = {"index": piece.index, "function": {"arguments": ""}}
                calls.setdefault(piece.index, blank)["function"]["arguments"] += piece.text
            else:
                field = _PROSE_FIELDS[type(piece)]
                delta[field] = delta.get(field, "") + piece.text
        return delta | {"tool_calls": list(calls.values())} if calls else delta

    def _new_call(self, start: CallStart) -> dict[str, Any]:
        return {
            "index": start.index,
            "id": call_id(start, self._parsing),
            "type": "function",
            "function": {"name": start.name, "arguments": ""},
        }
