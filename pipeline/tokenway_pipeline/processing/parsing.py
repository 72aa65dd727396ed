"""Splits a sample's text into reasoning, content and tool calls, once for every writer."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.model.formats import (
    CallStart,
    OutputParser,
    Piece,
    Reasoning,
    harmony,
    make_call_id,
)
from tokenway_pipeline.ports.engine import Finish
from tokenway_pipeline.preparation.prepared import Parsing, Sample
from tokenway_pipeline.processing.token_bytes import read_token_bytes


class SampleParser:
    __slots__ = ("_cut_off", "_has_reasoned", "_parser", "_parsing", "_sample")

    def __init__(self, sample: Sample, parsing: Parsing) -> None:
        self._sample = sample
        self._parsing = parsing
        self._parser = _open_parser(parsing)
        self._has_reasoned = self._cut_off = False

    @property
    def calls_complete(self) -> bool:
        return self._parser.calls_complete

    def feed(self, text: str, finish: Finish | None = None) -> Sequence[Piece]:
        """`finish` comes with the last text. Every call that starts in the result has an id."""
        pieces = self._parser.feed(text) if text else []
        if finish is not None:
            # A stop string, like a limit, ends the output where the model would have gone on.
            self._cut_off = finish.reason != "stop" or isinstance(finish.matched, str)
            pieces = pieces + self._parser.finish(cut_off=self._cut_off)
        for piece in pieces:
            if type(piece) is Reasoning:
                self._has_reasoned = True
            elif type(piece) is CallStart:
                pieces[pieces.index(piece)] = self._accept(piece)
        return pieces

    def _accept(self, start: CallStart) -> CallStart:
        parsing = self._parsing
        if parsing.only_these_tools and all(tool.name != start.name for tool in parsing.tools):
            cause = "the model called a tool that tool_choice does not allow"
            raise TokenwayError(502, cause, param="tool_choice", code="tool_not_allowed")
        earlier = parsing.earlier_calls + start.index
        return replace(start, id=start.id or make_call_id(parsing.tool_format, start.name, earlier))

    def reasoning_tokens(self, ids: Sequence[int]) -> int | None:
        """`ids` is the whole output. None where it is not searched for reasoning."""
        if not self._has_reasoned:
            form = self._parsing.reasoning
            return 0 if form and not form.stays_in_content else None
        return _count_reasoning_tokens(self._sample, ids, self._parsing, self._cut_off)


def _open_parser(parsing: Parsing) -> OutputParser:
    return OutputParser(
        parsing.reasoning,
        parsing.tool_format,
        parsing.tools,
        parsing.prompt_tail,
        constraint=parsing.constraint,
    )


def _count_reasoning_tokens(
    sample: Sample, ids: Sequence[int], parsing: Parsing, cut_off: bool
) -> int:
    """The tokens of each block of reasoning, with its markers.

    It reads the ids once the reply has ended, so the count costs a stream nothing for each token
    and does not depend on how the engine chunked its output.
    """
    token_bytes = list(
        map(read_token_bytes(sample.model.tokenizer, sample.stops).table.__getitem__, ids)
    )
    token_ends = list(accumulate(map(len, token_bytes)))
    # A byte that is no character becomes one question mark, so that the offsets hold.
    data = b"".join(token_bytes).decode(errors="surrogateescape").encode(errors="replace")
    count = counted_to = 0
    for start, end in _reasoning_spans(data.decode(), parsing, cut_off):
        first = max(counted_to, bisect_right(token_ends, start) if start else 0)
        counted_to = len(ids) if end is None else bisect_left(token_ends, end) + 1
        count += counted_to - first
    return count


def _reasoning_spans(
    text: str, parsing: Parsing, cut_off: bool
) -> Iterator[tuple[int, int | None]]:
    """In bytes. A block that the reply ends in has no end."""
    form, parser, offset = parsing.reasoning, _open_parser(parsing), 0
    opener, closer = (form.open, form.close) if form and form.close else ("", harmony.END)
    *closed, rest = text.split(closer)
    # Each part but the last ends with a closing marker, so each holds at most one block.
    for part in [*(before + closer for before in closed), rest]:
        is_closed = part.endswith(closer)
        pieces = parser.feed(part) + ([] if is_closed else parser.finish(cut_off=cut_off))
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
