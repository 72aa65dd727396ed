"""Reads a reply in which think blocks and tool calls are marked within running text."""

from collections.abc import Mapping

from tokenway_pipeline.model.formats.layout import ToolFormat
from tokenway_pipeline.model.formats.opening import Opening, Phase
from tokenway_pipeline.model.formats.pieces import Content, Reasoning
from tokenway_pipeline.model.formats.reasoning_formats import ReasoningFormat
from tokenway_pipeline.model.formats.scanners.calls import CallReader
from tokenway_pipeline.model.formats.scanners.cursor import Scan, markers
from tokenway_pipeline.model.formats.scanners.transcript import Transcript
from tokenway_pipeline.model.formats.tools import Tool


class BlockReader:
    def __init__(
        self,
        transcript: Transcript,
        reasoning: ReasoningFormat,
        tool_format: ToolFormat,
        tools: Mapping[str, Tool],
    ) -> None:
        self._transcript = transcript
        self._cursor = transcript.cursor
        self._reasoning = reasoning
        self._format = tool_format
        self._calls = CallReader(transcript, tools)

    def read(self, opening: Opening, *, may_reopen: bool) -> Scan[None]:
        transcript, cursor, reasoning = self._transcript, self._cursor, self._reasoning
        thinking = opening.phase is Phase.THINKING
        if opening.continued:
            transcript.begin(Reasoning if thinking else Content, continued=True)
        elif opening.phase is not Phase.ANSWERING:
            # A model may repeat the marker that its prompt ends with.
            if (yield from cursor.take_spaced(reasoning.open)):
                cursor.settle()
                thinking = True
            if thinking:
                transcript.begin(Reasoning)
        if thinking:
            yield from self._read_thoughts()
        if thinking or not opening.continued:
            yield from self._read_leading_calls()
        reopener = (reasoning.open,) if may_reopen and reasoning.reopens else ()
        stops = markers(*self._format.prose_openers, *reopener)
        while marker := (yield from transcript.copy_prose(stops)):
            if marker in reopener:
                self._skip(marker)
                transcript.begin(Reasoning)
                yield from self._read_thoughts()
            else:
                yield from self._calls.read(self._format.by_opener[marker])

    def _read_thoughts(self) -> Scan[None]:
        transcript, close = self._transcript, self._reasoning.close
        interrupting = [m for m in self._format.prose_openers if m == self._reasoning.ended_by]
        stops = markers(close, *interrupting)
        while marker := (yield from transcript.copy_prose(stops)):
            if marker == close:
                self._skip(marker)
                transcript.begin(Content)
                return
            yield from self._calls.read(self._format.by_opener[marker])
            # Only a real call ends the block. A mention of its marker is more reasoning.
            if transcript.kind is Content:
                transcript.give_back()
                if (yield from self._cursor.take_spaced(close)):
                    self._cursor.settle()
                return

    def _read_leading_calls(self) -> Scan[None]:
        if openers := self._format.leading_openers:
            yield from self._cursor.skip_space()
            if opener := (yield from self._cursor.peek(openers)):
                yield from self._calls.read(self._format.by_opener[opener])

    def _skip(self, marker: str) -> None:
        self._cursor.advance(len(marker))
        self._cursor.settle()
