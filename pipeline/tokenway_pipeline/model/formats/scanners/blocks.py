"""Reads a reply in which think blocks and tool calls are marked within running text."""

import re
from collections.abc import Mapping

from tokenway_pipeline.model.formats.cursor import Scan, markers
from tokenway_pipeline.model.formats.layout import ReasoningFormat, ToolFormat
from tokenway_pipeline.model.formats.opening import Opening, Phase
from tokenway_pipeline.model.formats.parsed_output import Content, Prose, Reasoning, Transcript
from tokenway_pipeline.model.formats.scanners.calls import CallReader
from tokenway_pipeline.model.formats.tools import Tool

# What begins and ends code in Markdown.
_CODE_MARKS = {"`": re.compile("`*"), "~~~": re.compile("~*")}
_SHORTEST_FENCE = 3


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
        self._tools = tools

    def read(self, opening: Opening, *, may_reopen: bool, calls_in_thought: bool) -> Scan[None]:
        transcript, cursor, reasoning = self._transcript, self._cursor, self._reasoning
        thinking = opening.phase is Phase.THINKING
        if opening.continued:
            transcript.begin(self._kind(thinking), continued=True)
        elif opening.phase is not Phase.ANSWERING:
            # A model may repeat the marker that its prompt ends with, or only close the block.
            if marker := (yield from cursor.take_spaced(reasoning.open, reasoning.close)):
                thinking = marker == reasoning.open
            if marker or thinking:
                self._cross("", thinking=thinking)
        in_thought = self._format.sure_openers if calls_in_thought else ()
        if thinking:
            yield from self._read_thoughts(in_thought)
        if thinking or not opening.continued:
            if reasoning.answer_open and (yield from cursor.take_spaced(reasoning.answer_open)):
                cursor.settle()
            if self._format.leading_openers:
                yield from self._read_leading_calls()
        reopener = (reasoning.open,) if may_reopen and reasoning.reopens else ()
        code_marks = _CODE_MARKS if self._tools else ()
        literals = (*self._format.prose_openers, *reopener, *reasoning.answer_ends, *code_marks)
        stops = in_prose = markers(*literals)
        fence = ""  # The marks that opened the code that the answer is in.
        while marker := (yield from transcript.copy_prose(stops)):
            if marker in reopener:
                self._cross(marker, thinking=True)
                yield from self._read_thoughts(in_thought)
            elif marker in reasoning.answer_ends:
                cursor.advance(len(marker))
                cursor.settle()
            elif marker == "\n":
                fence = ""
            elif marker in code_marks:
                run = yield from cursor.take_run(_CODE_MARKS[marker])
                fence = run if not fence else "" if run.startswith(fence) else fence
            elif fence and marker not in self._format.sure_openers:
                cursor.advance(len(marker))
            else:
                yield from self._calls_at(marker, in_code=bool(fence)).read()
            # Inline code ends with its line at the latest.
            stops = markers(*literals, "\n") if 0 < len(fence) < _SHORTEST_FENCE else in_prose

    def _read_thoughts(self, openers: tuple[str, ...]) -> Scan[None]:
        """A call in a thought is a draft if the thought closes, and real if the turn ends first."""
        transcript, cursor, close = self._transcript, self._cursor, self._reasoning.close
        while marker := (yield from transcript.copy_prose(markers(close, *openers))):
            if marker == close:
                self._cross(marker, thinking=False)
                return
            if (yield from self._calls_at(marker).begins()):
                closed = yield from cursor.copy_until(markers(close), lambda _: None)
                if not closed and not cursor.cut_off:
                    cursor.unread(cursor.unsettled())
                    return

    def _read_leading_calls(self) -> Scan[None]:
        yield from self._cursor.skip_space()
        if opener := (yield from self._cursor.peek(self._format.leading_openers)):
            yield from self._calls_at(opener).read()

    def _calls_at(self, opener: str, *, in_code: bool = False) -> CallReader:
        layout = self._format.by_opener[opener]
        sure = opener in layout.openers and not in_code
        return CallReader(self._transcript, self._tools, layout, sure=sure)

    def _cross(self, marker: str, *, thinking: bool) -> None:
        """Passes the marker at which a thought begins or ends."""
        self._cursor.advance(len(marker))
        if self._reasoning.stays_in_content:
            self._transcript.give_back()
        else:
            self._cursor.settle()
            self._transcript.begin(self._kind(thinking))

    def _kind(self, thinking: bool) -> Prose:
        return Reasoning if thinking and not self._reasoning.stays_in_content else Content
