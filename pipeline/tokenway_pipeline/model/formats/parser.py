"""Splits a model's output into content, reasoning and tool calls as it arrives."""

from collections.abc import Sequence

from tokenway_pipeline.model.formats.constraints import ReplyConstraint
from tokenway_pipeline.model.formats.cursor import Cursor, Markers
from tokenway_pipeline.model.formats.families import REASONING_FORMATS, TOOL_FORMATS
from tokenway_pipeline.model.formats.harmony import read_channels
from tokenway_pipeline.model.formats.layout import ReasoningFormat, ToolFormat
from tokenway_pipeline.model.formats.opening import Phase, read_opening
from tokenway_pipeline.model.formats.parsed_output import Piece, Transcript
from tokenway_pipeline.model.formats.scanners.blocks import BlockReader
from tokenway_pipeline.model.formats.tools import Tool


class OutputParser:
    """The pieces add up to the same reply however the text is cut into chunks.

    `prompt_tail` is the end of the rendered prompt, from the assistant's header on or earlier.
    `constraint` is the one that the engine was given, if any: it can change the calls' format.
    """

    __slots__ = ("_cursor", "_flowing", "_scan", "_transcript")

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        tool_format: ToolFormat | None,
        tools: Sequence[Tool],
        prompt_tail: str,
        *,
        constraint: ReplyConstraint | None = None,
    ) -> None:
        opening = read_opening(reasoning, tool_format, prompt_tail)
        if constraint is not None:
            tool_format = constraint.tool_format
        if tool_format is None or not tools:
            tool_format, tools = TOOL_FORMATS["passthrough"], ()
        by_name = {tool.name: tool for tool in tools}
        self._cursor = Cursor()
        self._transcript = Transcript(self._cursor, tool_format.padding)
        self._flowing: Markers | None = None
        if opening.harmony:
            self._scan = read_channels(
                self._transcript,
                by_name,
                in_message=opening.continued,
                thinking=opening.phase is Phase.THINKING,
            )
        else:
            reasoning = reasoning or REASONING_FORMATS["passthrough"]
            reader = BlockReader(self._transcript, reasoning, tool_format, by_name)
            self._scan = reader.read(
                opening,
                may_reopen=constraint is None,
                # A grammar that waits for the thought to close would not hold for such a call.
                calls_in_thought=constraint is None or not constraint.require_reasoning,
            )

    def feed(self, text: str) -> list[Piece]:
        flowing = self._flowing
        if flowing is not None and text and flowing.search_suspect(text) is None:
            return [self._transcript.kind(text)]
        self._cursor.extend(text)
        next(self._scan)
        self._flowing = self._transcript.flowing_until()
        return self._transcript.drain()

    def finish(self, *, cut_off: bool = False) -> list[Piece]:
        """Hands over whatever was held back. Call it once, after the last `feed`.

        The output is `cut_off` unless the model itself ended its turn.
        """
        self._cursor.ended, self._cursor.cut_off = True, cut_off
        next(self._scan, None)
        self._transcript.finish()
        return self._transcript.drain()

    @property
    def calls_complete(self) -> bool:
        """Whether there were calls, and the arguments of each ran to their end."""
        return 0 < self._transcript.calls_started == self._transcript.calls_completed
