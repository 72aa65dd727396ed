"""One choice of a chat completion whose text is split into reasoning, content and tool calls."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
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
    harmony,
    make_call_id,
)
from tokenway_pipeline.preparation.prepared import Parsing, Sample
from tokenway_pipeline.processing.chat import ChatChoice
from tokenway_pipeline.processing.choice import encode
from tokenway_pipeline.processing.openai import Envelope
from tokenway_pipeline.processing.pieces import read_pieces

_PROSE_FIELDS = {Reasoning: "reasoning_content", Content: "content"}


def open_parser(parsing: Parsing) -> OutputParser:
    return OutputParser(
        parsing.reasoning,
        parsing.tool_format,
        parsing.tools,
        parsing.prompt_tail,
        constraint=parsing.constraint,
    )


def last_pieces(parser: OutputParser, finish: Finish) -> list[Piece]:
    """A stop string, like a limit, ends the output where the model would have gone on."""
    return parser.finish(cut_off=finish.reason != "stop" or isinstance(finish.matched, str))


def call_id(start: CallStart, parsing: Parsing) -> str:
    earlier = parsing.earlier_calls + start.index
    return start.id or make_call_id(parsing.tool_format, start.name, earlier)


def count_reasoning_tokens(sample: Sample, ids: list[int], parsing: Parsing) -> int:
    """The tokens of each block of reasoning, with its markers.

    It reads the ids once the reply has ended, so the count costs a stream nothing for each token
    and does not depend on how the engine chunked its output.
    """
    token_bytes = list(
        map(read_pieces(sample.model.tokenizer, sample.stops).table.__getitem__, ids)
    )
    token_ends = list(accumulate(map(len, token_bytes)))
    # A byte that is no character becomes one question mark, so that the offsets hold.
    data = b"".join(token_bytes).decode(errors="surrogateescape").encode(errors="replace")
    count = counted_to = 0
    for start, end in _reasoning_spans(data.decode(), parsing):
        first = max(counted_to, bisect_right(token_ends, start) if start else 0)
        counted_to = len(ids) if end is None else bisect_left(token_ends, end) + 1
        count += counted_to - first
    return count


def _reasoning_spans(text: str, parsing: Parsing) -> Iterator[tuple[int, int | None]]:
    """In bytes. A block that the reply ends in has no end."""
    form, parser, offset = parsing.reasoning, open_parser(parsing), 0
    opener, closer = (form.open, form.close) if form and form.close else ("", harmony.END)
    *closed, rest = text.split(closer)
    # Each part but the last ends with a closing marker, so each holds at most one block.
    for part in [*(before + closer for before in closed), rest]:
        is_closed = part.endswith(closer)
        pieces = parser.feed(part) if is_closed else parser.feed(part) + parser.finish()
        if thoughts := [piece for piece in pieces if isinstance(piece, Reasoning)]:
            start, end = 0, offset + len(part.encode()) if is_closed else None
            if pieces[0] is not thoughts[0]:
                start = len(part[: part.find(opener or thoughts[0].text)].encode())
            if pieces[-1] is not thoughts[-1]:  # A tool call has ended it.
                last = thoughts[-1].text
                end = offset + len(part[: part.find(last) + len(last)].encode())
            yield offset + start, end
        if form and form.close and not form.reopens:
            return
        offset += len(part.encode())


class ParsedChatChoice(ChatChoice):
    def __init__(self, sample: Sample, envelope: Envelope, parsing: Parsing) -> None:
        super().__init__(sample, envelope)
        self._parsing = parsing
        self._parser = open_parser(parsing)
        self._has_reasoned = False
        # The bytes around a piece's text in its event: by its kind, or by its call's index.
        self._frames: dict[type | int, tuple[bytes, bytes]] = {}

    def close(self, finish: Finish) -> None:
        super().close(finish)
        self._texts.append("")  # The parser gets a last turn, for what it holds back.

    def reasoning_tokens(self) -> int | None:
        if not self._has_reasoned:
            return 0 if self._parsing.reasoning else None
        ids = self.arrived_ids[: self.completion_tokens].tolist()
        return count_reasoning_tokens(self.sample, ids, self._parsing)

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
        return pieces if self.finish is None else pieces + last_pieces(self._parser, self.finish)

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
                self._has_reasoned |= isinstance(piece, Reasoning)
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
