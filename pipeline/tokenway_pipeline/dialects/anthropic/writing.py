"""Writes a sample as a message of content blocks, or as the events that add up to one."""

from collections.abc import Sequence
from contextlib import suppress

import pydantic_core

from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.dialects.anthropic.schemas import Json
from tokenway_pipeline.dialects.anthropic.turns import signature_of
from tokenway_pipeline.model.formats import CallArguments, CallStart, Content, Piece, Reasoning
from tokenway_pipeline.model.formats.parsed_output import UNPARSED_KEY
from tokenway_pipeline.ports.engine import Logprobs
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.writers import ReplyWriter, SampleWriter

_BEFORE_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":'
)
_AFTER_DELTA = b"}}\n\n"
# By the kind of piece: its delta's type, and the key of its text.
_DELTAS: dict[type, tuple[bytes, bytes]] = {
    Content: (b"text_delta", b"text"),
    Reasoning: (b"thinking_delta", b"thinking"),
    CallArguments: (b"input_json_delta", b"partial_json"),
}


def event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


_MESSAGE_STOP = event("message_stop")


class Asked(Record):
    """What a reply needs of its request, whose history need not stay in memory."""

    model: str
    max_tokens: int
    omits_thinking: bool


class MessageWriter(SampleWriter):
    def __init__(self, sample: Sample, asked: Asked) -> None:
        super().__init__(sample)
        self._asked = asked
        self._pieces: list[Piece] = []
        self._has_started = False
        self._index = -1  # of the open block
        self._kind: type | None = None  # of the pieces that go on with that block
        self._flowing: type | None = None  # the same, unless they are omitted
        self._before_delta = b""
        self._omitted: list[str] = []

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
        self._pieces += pieces

    def add_as_events(
        self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None
    ) -> bytes:
        if len(pieces) == 1 and type(piece := pieces[0]) is self._flowing:
            text: str = piece.text  # type: ignore[union-attr]
            return b"".join((self._before_delta, encode(text), _AFTER_DELTA))
        self._pieces += pieces
        return self.events()

    def events(self) -> bytes:
        events = []
        if not self._has_started:
            self._has_started = True
            events.append(event("message_start", message=self._message([], has_ended=False)))
        pieces, self._pieces = self._pieces, []
        for piece in pieces:
            if type(piece) is not self._kind:
                events += self._stop_block(), self._start_block(piece)
            if isinstance(piece, CallStart):
                continue
            if self._flowing:
                events += self._before_delta, encode(piece.text), _AFTER_DELTA
            else:
                self._omitted.append(piece.text)
        if self.finish is not None:
            ending = event("message_delta", delta=self._ending(), usage=self._usage(has_ended=True))
            events += self._stop_block(), ending
        return b"".join(events)

    def whole(self) -> Json:
        runs: list[tuple[Piece, list[str]]] = []
        kind = None
        for piece in self._pieces:
            if type(piece) is not kind:
                runs.append((piece, []))
                kind = _goes_on_with(piece)
            if not isinstance(piece, CallStart):
                runs[-1][1].append(piece.text)
        content = [self._block(first, "".join(texts)) for first, texts in runs]
        return self._message(content, has_ended=True)

    def _block(self, first: Piece, text: str) -> Json:
        if isinstance(first, CallStart):
            return {"type": "tool_use", "id": first.id, "name": first.name, "input": _input(text)}
        if isinstance(first, Reasoning):
            shown, omitted = ("", text) if self._asked.omits_thinking else (text, "")
            signature = signature_of(omitted) if text else ""
            return {"type": "thinking", "thinking": shown, "signature": signature}
        return {"type": "text", "text": text}

    def _start_block(self, first: Piece) -> bytes:
        self._index += 1
        self._kind = kind = _goes_on_with(first)
        self._flowing = None if kind is Reasoning and self._asked.omits_thinking else kind
        self._before_delta = _BEFORE_DELTA % (self._index, *_DELTAS[kind])
        return event("content_block_start", index=self._index, content_block=self._block(first, ""))

    def _stop_block(self) -> bytes:
        if self._kind is None:
            return b""
        stop = event("content_block_stop", index=self._index)
        if self._kind is not Reasoning:
            return stop
        omitted, self._omitted = "".join(self._omitted), []
        delta = {"type": "signature_delta", "signature": signature_of(omitted)}
        return event("content_block_delta", index=self._index, delta=delta) + stop

    def _message(self, content: list[Json], *, has_ended: bool) -> Json:
        return {
            "id": self.sample.id,
            "type": "message",
            "role": "assistant",
            "model": self._asked.model,
            "content": content,
            **(self._ending() if has_ended else {"stop_reason": None, "stop_sequence": None}),
            "usage": self._usage(has_ended=has_ended),
        }

    def _ending(self) -> Json:
        assert self.finish is not None
        reason, sequence = "end_turn", None
        if self.finish.reason == "abort":
            reason = "pause_turn"
        elif self.finish.reason == "length":
            has_all = self.completion_tokens >= self._asked.max_tokens
            reason = "max_tokens" if has_all else "model_context_window_exceeded"
        elif self.ends_with_calls:
            reason = "tool_use"
        elif self.finish.matched in self.sample.stops.strings:
            reason, sequence = "stop_sequence", self.finish.matched
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, *, has_ended: bool) -> Json:
        """The three counts of the input add up to the prompt."""
        usage: Json = {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": self.completion_tokens if has_ended else 0,
        }
        if has_ended and (thinking_tokens := self.reasoning_tokens()) is not None:
            usage["output_tokens_details"] = {"thinking_tokens": thinking_tokens}
        return usage


def _goes_on_with(first: Piece) -> type:
    return CallArguments if isinstance(first, CallStart) else type(first)


def _input(arguments: str) -> object:
    """Of a call that was cut off, the values that are whole: the SDK reads a stream so."""
    with suppress(ValueError):
        return pydantic_core.from_json(arguments or "{}", allow_partial=True)
    return {UNPARSED_KEY: arguments}


class MessageReply(ReplyWriter[MessageWriter]):
    def __init__(self, asked: Asked) -> None:
        super().__init__()
        self._asked = asked

    def sample_writer(self, sample: Sample) -> MessageWriter:
        return MessageWriter(sample, self._asked)

    def body(self) -> bytes:
        return encode(self.samples[0].whole())

    def closing_events(self) -> bytes:
        return _MESSAGE_STOP
