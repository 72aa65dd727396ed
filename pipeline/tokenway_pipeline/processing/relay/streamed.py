"""A worker's stream, whose events go on to the client as they come."""

from codecs import BOM_UTF8
from collections.abc import Mapping

from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.preparation.prepared import Relay, Route
from tokenway_pipeline.processing.relay.checks import token_counts
from tokenway_pipeline.processing.relay.editor import Editor
from tokenway_pipeline.processing.relay.events import EventCutter, ends_a_stream, is_done
from tokenway_pipeline.processing.relay.opening import has_opened
from tokenway_pipeline.processing.reply import Reply


class StreamedBody:
    __slots__ = (
        "_editor",
        "_events",
        "_head",
        "_preamble",
        "_relay",
        "_reply",
        "cutter",
        "held",
        "latest",
    )

    def __init__(
        self, relay: Relay, reply: Reply, editor: Editor, head: tuple[int, Mapping[str, str]]
    ) -> None:
        self._relay, self._reply, self._editor, self._head = relay, reply, editor, head
        self.cutter = EventCutter()
        # Held until output follows, so that another worker can still take over. Then None.
        self._preamble: bytes | None = b""
        self.held: list[bytes] = []  # to be taken again when prefill has finished
        self.latest = (b"", b"")  # the last two writes, where the token counts are
        # Those that hold no token: a chat choice's first and last.
        self._events = -2 * relay.count if relay.route is Route.CHAT else 0

    def take(self, events: bytes, owes_prefill: bool) -> bytes:
        """Gives what the client may see now."""
        reply, editor = self._reply, self._editor
        if self._preamble is not None:
            # After a comment of the router's, the mark would hide a field.
            events = events.removeprefix(BOM_UTF8)
            if b"data:" in events:
                if not has_opened(self._relay.route, events):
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
        editor.sightings.scan(events)
        if reply.is_strict and is_done(events):
            editor.report_missing_outputs()  # The error must take the place of this ending.
        if events:
            self.latest = (self.latest[1], events)
            self._events += events.count(b"data: {") or events.count(b"data:{")
        return events

    def flush(self) -> bytes:
        """What follows the last whole event. Raises if the worker broke off."""
        rest = self.cutter.flush()
        if self._preamble and b"data:" not in rest:
            raise WorkerError(502, "the worker's stream ended unfinished")
        if self._relay.route.generates:
            if b"data:" in rest:
                if not is_done(rest):
                    raise WorkerError(502, "the worker's stream ended inside an event")
            elif not ends_a_stream(self.held[-1] if self.held else self.latest[1]):
                raise WorkerError(502, "the worker's stream ended unfinished")
        return rest

    def generated(self) -> int:
        """Until the worker gives a count, an event is taken for a token."""
        return max(0, self._events) if self._relay.route.generates else 0

    def counts(self) -> list[int]:
        """The prompt, cached and completion tokens."""
        relay = self._relay
        counted = next((events for events in self.latest[::-1] if b"_tokens" in events), b"")
        last_event = counted[max(0, counted.rfind(b"data: {")) :]
        prompt, cached, completion = token_counts(relay.route, [last_event])
        # An event of `/generate` counts only its own sample.
        if not completion or (relay.route is Route.GENERATE and relay.count > 1):
            completion = self.generated()
        return [prompt, cached, completion]

    def finish(self) -> None:
        self._editor.report_missing_outputs()
