"""Turns ids into text as they come, and finds where the sample ends.

The result never depends on how the ids were cut into chunks: a sample ends at the first token
that completes a stop, as if the tokens had come one at a time.
"""

from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Iterator
from heapq import merge
from itertools import accumulate, takewhile

from tokenway_pipeline.base.limits import MAX_INT32
from tokenway_pipeline.model.formats import ReasoningFormat, harmony
from tokenway_pipeline.model.formats.opening import Opening, Phase
from tokenway_pipeline.ports.engine import Finish
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.token_bytes import read_token_bytes


class StopDecoder:
    __slots__ = (
        "_answer",
        "_bytes",
        "_first_bytes",
        "_held",
        "_keep_stop",
        "_least",
        "_most",
        "_partial",
        "_piece",
        "_plain_text",
        "_stop_ids",
        "count",
        "stop",
    )

    def __init__(self, sample: Sample) -> None:
        stops = sample.stops
        self._bytes = read_token_bytes(sample.model.tokenizer, stops)
        self._piece = self._bytes.table.__getitem__
        self._plain_text = self._bytes.plain_text
        self._first_bytes = self._bytes.first_bytes
        self._stop_ids = stops.token_ids
        self._keep_stop = stops.keep_stop
        self._least = sample.sampling.min_new_tokens
        most = sample.sampling.max_new_tokens
        self._most = MAX_INT32 if most is None else most
        self._answer = AnswerFinder(*stops.skipped_reasoning) if stops.skipped_reasoning else None
        self._held = b""  # might be the start of a stop string
        self._partial = b""  # the start of a character
        self.count = 0  # ids that belong to the sample, the stop's included
        self.stop: Finish | None = None

    def feed(self, ids: list[int]) -> str:
        """The text that is now safe to show. Ids past the end are not counted."""
        answer = self._answer
        if (
            len(ids) == 1
            and not (self._held or self._partial or answer)
            and self.count < self._most
        ):
            text = self._plain_text[ids[0]]
            if text is not None and ids[0] not in self._stop_ids:
                self.count += 1
                return text
        if self.count + len(ids) > self._most:
            ids = ids[: self._most - self.count]
            self.stop = Finish("length")
        trimmed = 0
        if not self._stop_ids.isdisjoint(ids) and (at := self._find_stop_id(ids)) is not None:
            self.stop = Finish("stop", ids[at])
            trimmed = 0 if self._keep_stop else 1
            ids = ids[: at + 1 - trimmed]
        data = self._bytes.join(ids)
        taken = len(ids) + trimmed
        if answer:
            answer.output += data
        # Most tokens hold no byte that a stop string starts with.
        if self._held or (self._first_bytes and data.translate(None, self._first_bytes) != data):
            data, taken = self._match_strings(ids, self._held + data, taken)
        self.count += taken
        return self._to_text(data, final=False)

    def flush(self) -> str:
        """At the end: what was held back for a stop string that never came."""
        held, self._held = self._held, b""
        return self._to_text(held, final=True)

    def _find_stop_id(self, ids: list[int]) -> int | None:
        start = max(0, self._least - self.count)
        return next((i for i in range(start, len(ids)) if ids[i] in self._stop_ids), None)

    def _match_strings(self, ids: list[int], data: bytes, taken: int) -> tuple[bytes, int]:
        strings = self._bytes.stop_strings
        if any(string in data for string in strings):
            ends = list(accumulate(map(len, map(self._piece, ids)), initial=len(self._held)))
            matches = self._matches(data, ends)
            if first := next(matches, None):
                taken = bisect_left(ends, first[0])
                in_that_token = [first, *takewhile(lambda match: match[0] <= ends[taken], matches)]
                start, end, string = min((start, end, s) for end, start, s in in_that_token)
                self.stop = Finish("stop", strings[string])
                self._held = b""
                return data[: end if self._keep_stop else start], taken
        safe = min(_unfinished_match(data, string) for string in strings)
        self._held = data[safe:]
        return data[:safe], taken

    def _matches(self, data: bytes, token_ends: list[int]) -> Iterator[tuple[int, int, bytes]]:
        """The end, start and string of each that counts, in order of their ends.

        As in vLLM, one that is complete within the least number of tokens does not count.
        """
        too_early = token_ends[min(max(0, self._least - self.count), len(token_ends) - 1)]
        matches = merge(*(_occurrences(s, data, too_early) for s in self._bytes.stop_strings))
        if (answer := self._answer) is None:
            return iter(matches)
        offset = len(answer.output) - len(data)
        return (match for match in matches if answer.holds(offset + match[1], offset + match[0]))

    def _to_text(self, data: bytes, final: bool) -> str:
        for marker in self._bytes.markers:
            data = data.replace(marker, b"")
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        return text


def _occurrences(string: bytes, data: bytes, ending_after: int) -> Iterator[tuple[int, int, bytes]]:
    at = max(0, ending_after - len(string) + 1)
    while (at := data.find(string, at)) >= 0:
        yield at + len(string), at, string
        at += 1


def _unfinished_match(data: bytes, string: bytes) -> int:
    """Where the longest tail of `data` that begins `string` starts."""
    at = data.find(string[0], max(0, len(data) - len(string) + 1))
    while at >= 0 and not string.startswith(data[at:]):
        at = data.find(string[0], at + 1)
    return len(data) if at < 0 else at


class AnswerFinder:
    """Tells a chat's answer from its reasoning, and from the markup and padding between them.

    The parser cannot: it holds text back, and a stop is decided at the token that completes it.
    """

    def __init__(self, reasoning: ReasoningFormat, opening: Opening) -> None:
        self.output = bytearray()  # all so far
        self._open, self._close = reasoning.open.encode(), reasoning.close.encode()
        self._answer_open = reasoning.answer_open.encode()
        self._reopens = reasoning.reopens
        self._may_open = opening.phase is Phase.UNDECIDED or self._reopens
        self._at = 0  # Markers before this have been passed.
        self._awaited: list[bytes] = []  # the markers that stand before the answer, in order
        self._begins: int | None = None  # None until the answer's first character
        self._is_padded = not opening.harmony
        if opening.phase is Phase.ANSWERING and opening.continued:
            self._begins = 0
        elif opening.harmony:
            self._awaited = [f"{harmony.CHANNEL}final".encode(), harmony.MESSAGE.encode()]
        elif opening.phase is Phase.THINKING:
            self._awaited = [self._close]

    def holds(self, start: int, end: int) -> bool:
        """Whether these bytes are the answer's, judged by those up to `end`, which never falls."""
        while True:
            if self._awaited:
                if not self._pass(self._awaited[0], end):
                    return False
                del self._awaited[0]
            elif self._begins is None:
                if not self._pass_padding(end):
                    return False
            elif self._reopens and self._pass(self._open, end):
                self._awaited, self._begins = [self._close], None
            else:
                return start >= self._begins

    def _pass(self, marker: bytes, end: int) -> bool:
        found = self.output.find(marker, self._at, end)
        self._at = found + len(marker) if found >= 0 else max(self._at, end - len(marker) + 1)
        return found >= 0

    def _pass_padding(self, end: int) -> bool:
        """One step towards the answer's first character. False if that takes more output."""
        if not self._is_padded:
            self._begins = self._at
            return True
        rest = self.output[self._at : end].lstrip()
        self._at = end - len(rest)
        opener = self._open if self._may_open else b""
        for marker in filter(None, (opener, self._close, self._answer_open)):
            if rest.startswith(marker):
                self._at += len(marker)
                self._awaited, self._may_open = [self._close] * (marker == opener), self._reopens
                return True
            if marker.startswith(rest):
                return False
        self._begins = self._at
        return True
