"""A worker's reply on its way: a stream that goes on as it comes, or a whole body in pieces."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.lazy_bytes import PIECE_BYTES, ReplyBytes
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.relay.checks import token_counts
from tokenway_pipeline.relay.cutting import PieceCutter
from tokenway_pipeline.relay.documents import has_opened
from tokenway_pipeline.relay.editor import Editor
from tokenway_pipeline.relay.events import EventCutter, ends_a_stream, is_done

if TYPE_CHECKING:
    from tokenway_pipeline.relay.job import RelayJob


class StreamedBody:
    __slots__ = (
        "_editor",
        "_events",
        "_head",
        "_is_plain",
        "_preamble",
        "_relay",
        "_reply",
        "cutter",
        "held",
        "latest",
    )

    def __init__(
        self, relay: "RelayJob", reply: Reply, editor: Editor, head: tuple[int, Mapping[str, str]]
    ) -> None:
        self._relay, self._reply, self._editor, self._head = relay, reply, editor, head
        self.cutter = EventCutter()
        # Held until output follows, so that another worker can still take over. Then None.
        self._preamble: bytes | None = b""
        self._is_plain = False  # whether output now passes with nothing to do but count it
        self.held: list[bytes] = []  # to be taken again when prefill has finished
        self.latest = (b"", b"")  # the last two writes, where the token counts are
        self._events = -relay.rules.events_without_tokens * relay.count

    def take(self, events: bytes, owes_prefill: bool) -> ReplyBytes:
        """Gives what the client may see now."""
        reply, editor = self._reply, self._editor
        if self._is_plain and (count := events.count(b"data: {")):
            self.latest = (self.latest[1], events)
            self._events += count
            return events
        if self._preamble is not None:
            # After a comment of the router's, the mark would hide a field.
            events = events.removeprefix(BOM_UTF8)
            if b"data:" in events:
                if not has_opened(self._relay.rules, events):
                    self._preamble += events
                    return b""
                events, self._preamble = self._preamble + events, None
            reply.client.set_head(*self._head)
        if events.find(b"data:") < 0:  # Only comments, so another worker can still take over.
            reply.client.stream(events)
            return b""
        if owes_prefill:
            self.held.append(events)
            return b""
        events = editor.restore_ids(events)
        if editor.parses:
            events = editor.edit_events(events)
        editor.output_search.scan(events)
        if reply.is_strict and is_done(events):
            editor.report_missing_outputs()  # The error must take the place of this ending.
        if events:
            self.latest = (self.latest[1], events)
            self._events += events.count(b"data: {") or events.count(b"data:{")
        self._is_plain = editor.is_idle and not reply.is_strict
        return editor.fill_in(events) if editor.merges else events

    def flush(self) -> bytes:
        """What follows the last whole event. Raises if the worker broke off."""
        rest = self.cutter.flush()
        if self._preamble and b"data:" not in rest:
            raise WorkerError(502, "the worker's stream ended unfinished")
        if self._relay.rules.generates:
            if b"data:" in rest:
                if not is_done(rest):
                    raise WorkerError(502, "the worker's stream ended inside an event")
            elif not ends_a_stream(self.held[-1] if self.held else self.latest[1]):
                raise WorkerError(502, "the worker's stream ended unfinished")
        return rest

    def generated(self) -> int:
        """Until the worker gives a count, an event is taken for a token."""
        return max(0, self._events)

    def counts(self) -> list[int]:
        """The prompt, cached and completion tokens."""
        relay = self._relay
        counted = next((events for events in self.latest[::-1] if b"_tokens" in events), b"")
        last_event = counted[max(0, counted.rfind(b"data: {", 0, counted.rfind(b"_tokens"))) :]
        prompt, cached, completion = token_counts(relay.rules, [last_event])
        if not completion or (relay.rules.counts_each_sample and relay.count > 1):
            completion = self.generated()
        if relay.rules.counts_each_sample and relay.prompts > 1:
            prompt = cached = 0  # They are those of one prompt, and must not pass for the batch's.
        return [prompt, cached, completion]

    def finish(self) -> None:
        self._editor.report_missing_outputs()


class WholeBody:
    __slots__ = (
        "_counts",
        "_editor",
        "_head",
        "_pieces",
        "_read",
        "_relay",
        "_reply",
        "cutter",
        "flush",
    )

    def __init__(
        self, relay: "RelayJob", reply: Reply, editor: Editor, head: tuple[int, Mapping[str, str]]
    ) -> None:
        self._relay, self._reply, self._editor, self._head = relay, reply, editor, head
        self.cutter = PieceCutter()
        self.flush = self.cutter.flush
        self._pieces: list[bytes] = []
        self._counts = [0, 0, 0]
        self._read: tuple[int, bytes, Any] | None = None

    def take(self, piece: bytes, owes_prefill: bool) -> bytes:
        """The client sees nothing yet."""
        piece = self._editor.restore_ids(piece)
        self._pieces.append(piece)
        self._editor.output_search.scan(piece)
        return b""

    def is_long_to_read(self) -> bool:
        return self._editor.parses and sum(map(len, self._pieces)) > PIECE_BYTES

    def read(self) -> tuple[int, bytes, Any]:
        """The reply's size, and what the editor makes of it."""
        if self._read is None:
            pieces = self._relay.rules.amend(self._relay, self._pieces)
            self._read = sum(map(len, pieces)), *self._editor.read_whole(pieces)
        return self._read

    def counts(self) -> list[int]:
        """The prompt, cached and completion tokens of a complete reply."""
        self._counts = token_counts(self._relay.rules, self._pieces)
        return self._counts

    def finish(self) -> None:
        editor, client = self._editor, self._reply.client
        self._reply.note_first_token()
        if editor.parses:
            size, skeleton, document = self.read()
            body = editor.edit_whole(skeleton, document)
        else:
            pieces = self._relay.rules.amend(self._relay, self._pieces)
            size, body = sum(map(len, pieces)), _letting_go(pieces)
        self._pieces, self._read = [], None
        prompt, _, completion = self._counts
        editor.report_missing_outputs(has_rows=prompt + completion - 1 != self._relay.experts_start)
        client.set_head(*self._head)
        client.send(body, None if editor.merges else size)


def _letting_go(pieces: list[bytes]) -> Iterator[bytes]:
    """A piece that was sent makes room for another reply's."""
    pieces.reverse()
    while pieces:
        yield pieces.pop()
