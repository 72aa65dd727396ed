"""Takes an HTTP worker's bytes to the client: events as they come, a whole reply at its end."""

from codecs import BOM_UTF8
from collections.abc import Mapping

from tokenway_pipeline.building import Call
from tokenway_pipeline.engine import EngineCall
from tokenway_pipeline.errors import TokenwayError, WorkerError
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.preparation.prepared import Relay, Route
from tokenway_pipeline.processing.relay.aborted import aborted_ending, aborted_reply
from tokenway_pipeline.processing.relay.checks import Sightings, token_counts
from tokenway_pipeline.processing.relay.editor import Editor
from tokenway_pipeline.processing.relay.events import EventCutter, ends_a_stream, is_done
from tokenway_pipeline.processing.relay.pieces import PieceCutter
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.sink import Sink


class RelaySink(Sink):
    _editor: Editor
    _aborts_by_hanging_up: bool

    def __init__(self, relay: Relay, reply: Reply) -> None:
        super().__init__(reply)
        reply.leave_to_the_worker()
        self.is_opaque = not reply.is_stream
        self._relay = relay
        self._sightings = Sightings(relay, stream=reply.is_stream)
        self._cutter: EventCutter | PieceCutter = PieceCutter()
        self._head: tuple[int, Mapping[str, str]] = (200, {})
        self._streams = self._prefill_streams = False
        self._pieces: list[bytes] = []  # the whole reply, or events that wait for prefill
        self._prefill: list[bytes] = []
        self._owes_prefill = False
        self._latest = (b"", b"")  # the last two writes, where the token counts are
        self._is_complete = False
        # Those that hold no token: a chat choice's first and last.
        self._events = -2 * relay.count if relay.route is Route.CHAT else 0
        self._reported = [0, 0, 0]  # the prompt, cached and completion tokens

    def begin(self, call: Call, source: EngineCall) -> None:
        super().begin(call, source)
        self._editor = Editor(self._relay, self.reply, call.engine_ids, pair=len(call.legs) > 1)
        self._owes_prefill = self._editor.merges
        self._aborts_by_hanging_up = bool(call.legs[0].worker.profile.model_names)

    def head(self, role: Role, status: int, headers: Mapping[str, str], is_stream: bool) -> None:
        if role is Role.PREFILL:
            self._prefill_streams = is_stream
            return
        self._head, self._streams = (status, headers), is_stream
        if is_stream:
            self._cutter = EventCutter()

    def data(self, role: Role, data: bytes) -> None:
        if role is Role.PREFILL:
            self._prefill.append(data)
        elif piece := self._cutter.feed(data):
            self._take(piece)

    def leg_finished(self, role: Role) -> bool:
        """Whether the leg was aborted, where the other must hear of that."""
        if role is Role.PREFILL:
            cutter = PieceCutter()
            pieces, self._prefill = [*map(cutter.feed, self._prefill), cutter.flush()], []
            aborted = self._editor.read_prefill(pieces, stream=self._prefill_streams)
            self._release_events()
            return aborted
        must_end = self._streams and self._relay.route.generates
        if rest := self._cutter.flush():
            if must_end and b"data:" in rest and not is_done(rest):
                raise WorkerError(502, "the worker's stream ended inside an event")
            self._take(rest)
        if must_end and not ends_a_stream(self._pieces[-1] if self._pieces else self._latest[1]):
            raise WorkerError(502, "the worker's stream ended unfinished")
        self._is_complete = True
        return False

    def waits_for(self, role: Role) -> bool:
        return self._owes_prefill if role is Role.PREFILL else not self._is_complete

    def has_everything(self) -> bool:
        has_ended = self._is_complete or is_done(self._latest[1])
        return has_ended and not self._owes_prefill

    def remainder(self) -> None:
        """The router has no token ids to go on from."""

    def finish(self, *, aborted: bool) -> None:
        if not self._is_complete and not self.has_everything():
            return self._finish_unanswered()
        if self._owes_prefill and not aborted:
            raise WorkerError(502, "the prefill worker did not finish its reply")
        self._release_events()
        if self._streams:
            return self._report_missing_outputs()
        self.reply.note_first_token()
        pieces, self._pieces = self._pieces, []
        prompt, _, completion = self._reported
        body = self._editor.edit_whole(pieces) if self._editor.parses else iter(pieces)
        self._report_missing_outputs(has_rows=prompt + completion - 1 != self._relay.experts_start)
        self.reply.client.set_head(*self._head)
        return self.reply.client.send(body, None if self._editor.merges else sum(map(len, pieces)))

    def _generated(self) -> int:
        """Until the worker gives a count, an event is taken for a token."""
        return max(0, self._events) if self._relay.route.generates else 0

    def _usage(self) -> tuple[int, int, int, int]:
        relay = self._relay
        if self._streams:
            counted = next((events for events in self._latest[::-1] if b"_tokens" in events), b"")
            last_event = counted[max(0, counted.rfind(b"data: {")) :]
            self._reported = token_counts(relay.route, [last_event])
        elif self._is_complete:
            self._reported = token_counts(relay.route, self._pieces)
        prompt, cached, completion = self._reported
        # An event of `/generate` counts only its own sample.
        if not completion or (self._streams and relay.route is Route.GENERATE and relay.count > 1):
            completion = self._generated()
        return prompt, cached, completion, relay.count or 1

    def _take(self, piece: bytes) -> None:
        piece = self._editor.restore_ids(piece)
        if not self._streams:
            self._pieces.append(piece)
            self._sightings.scan(piece)
            return
        if not self.has_shown:  # After a comment of the router's, the mark would hide a field.
            piece = piece.removeprefix(BOM_UTF8)
            self.reply.client.set_head(*self._head)
        if b"data:" not in piece:  # Only comments, so another worker can still take over.
            self._write(piece)
        elif self._owes_prefill:
            self._pieces.append(piece)
        else:
            self._pass_on(piece)

    def _release_events(self) -> None:
        self._owes_prefill = False
        if self._streams:
            held, self._pieces = self._pieces, []
            for events in held:
                self._pass_on(events)

    def _pass_on(self, events: bytes) -> None:
        if self._editor.parses:
            events = self._editor.edit_events(events)
        self._sightings.scan(events)
        if self.reply.is_strict and is_done(events):
            self._report_missing_outputs()  # The error must take the place of this ending.
        if not self.has_shown:
            self._first_output = self.reply.note_first_token(), 1
        if events:
            self._latest = (self._latest[1], events)
            self._events += events.count(b"data: {") or events.count(b"data:{")
            self.has_shown = True
            if not self._write(events):
                self._hold_back()

    def _report_missing_outputs(self, *, has_rows: bool = True) -> None:
        for key, cause in self._sightings.faults():
            if key not in self._editor.keys_from_prefill and (has_rows or key != "routed_experts"):
                self.reply.mismatch(self._relay.id, key, cause)

    def _finish_unanswered(self) -> None:
        if self.has_shown and self._aborts_by_hanging_up and self._relay.route.generates:
            self.reply.client.stream(aborted_ending(self._relay, b"".join(self._latest)))
            return
        if self.has_shown:
            raise TokenwayError(
                504, "the request was aborted, and the worker did not end its reply"
            )
        body = aborted_reply(self._relay, stream=self.reply.is_stream)
        if self.reply.is_stream:
            self.reply.client.stream(body)
        else:
            self.reply.client.send(body)
