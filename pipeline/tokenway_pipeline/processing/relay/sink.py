"""Takes the bytes of an HTTP worker, or of a pair, into a streamed or a whole body."""

from collections.abc import Mapping

from tokenway_pipeline.building import Call
from tokenway_pipeline.engine import EngineCall
from tokenway_pipeline.errors import TokenwayError, WorkerError
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.preparation.prepared import Relay
from tokenway_pipeline.processing.relay.aborted import aborted_ending, aborted_reply
from tokenway_pipeline.processing.relay.editor import Editor
from tokenway_pipeline.processing.relay.events import is_done
from tokenway_pipeline.processing.relay.pieces import PieceCutter
from tokenway_pipeline.processing.relay.streamed import StreamedBody
from tokenway_pipeline.processing.relay.whole import WholeBody
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.sink import Sink


class RelaySink(Sink):
    _editor: Editor
    _body: StreamedBody | WholeBody  # from the worker's head on, which says what follows
    _aborts_by_hanging_up: bool

    def __init__(self, relay: Relay, reply: Reply) -> None:
        super().__init__(reply)
        reply.leave_to_the_worker()
        self.is_opaque = not reply.is_stream
        self._relay = relay
        self._stream: StreamedBody | None = None  # the body, if it is one
        self._prefill: list[bytes] = []
        self._prefill_streams = self._owes_prefill = self._is_complete = False

    def begin(self, call: Call, source: EngineCall) -> None:
        super().begin(call, source)
        self._editor = Editor(self._relay, self.reply, call.engine_ids, pair=len(call.legs) > 1)
        self._owes_prefill = self._editor.merges
        self._aborts_by_hanging_up = bool(call.legs[0].worker.profile.model_names)

    def head(self, role: Role, status: int, headers: Mapping[str, str], is_stream: bool) -> None:
        if role is Role.PREFILL:
            self._prefill_streams = is_stream
        elif is_stream:
            self._stream = StreamedBody(self._relay, self.reply, self._editor, (status, headers))
            self._body = self._stream
        else:
            self._body = WholeBody(self._relay, self.reply, self._editor, (status, headers))

    def data(self, role: Role, data: bytes) -> None:
        if role is Role.PREFILL:
            self._prefill.append(data)
        elif (piece := self._body.cutter.feed(data)) and (
            events := self._body.take(piece, self._owes_prefill)
        ):
            self._show(events)

    def leg_finished(self, role: Role) -> bool:
        """Whether the leg was aborted, where the other must hear of that."""
        if role is Role.PREFILL:
            cutter = PieceCutter()
            pieces, self._prefill = [*map(cutter.feed, self._prefill), cutter.flush()], []
            aborted = self._editor.read_prefill(pieces, stream=self._prefill_streams)
            if self._owes_prefill:
                self._release_events()
            return aborted
        if (rest := self._body.flush()) and (events := self._body.take(rest, self._owes_prefill)):
            self._show(events)
        self._is_complete = True
        return False

    def waits_for(self, role: Role) -> bool:
        return self._owes_prefill if role is Role.PREFILL else not self._is_complete

    def has_everything(self) -> bool:
        has_ended = self._is_complete or bool(self._stream and is_done(self._stream.latest[1]))
        return has_ended and not self._owes_prefill

    def remainder(self) -> None:
        """The router has no token ids to go on from."""

    def finish(self, *, aborted: bool) -> None:
        if not self._is_complete and not self.has_everything():
            return self._finish_unanswered()
        if self._owes_prefill:
            if not aborted:
                raise WorkerError(502, "the prefill worker did not finish its reply")
            self._release_events()
        return self._body.finish()

    def _generated(self) -> int:
        return self._stream.generated() if self._stream else 0

    def _usage(self) -> tuple[int, int, int, int]:
        has_counts = self._is_complete or self._stream
        prompt, cached, completion = self._body.counts() if has_counts else (0, 0, 0)
        return prompt, cached, completion, self._relay.count or 1

    def _release_events(self) -> None:
        self._owes_prefill = False
        if stream := self._stream:
            held, stream.held = stream.held, []
            for piece in held:
                if events := stream.take(piece, owes_prefill=False):
                    self._show(events)

    def _show(self, events: bytes) -> None:
        if not self.has_shown:
            self._first_output = self.reply.note_first_token(), 1
            self.has_shown = True
        if not self._write(events):
            self._hold_back()

    def _finish_unanswered(self) -> None:
        if self.has_shown and self._stream:
            if self._aborts_by_hanging_up and self._relay.route.generates:
                self._write(aborted_ending(self._relay, b"".join(self._stream.latest)))
                return
            raise TokenwayError(
                504, "the request was aborted, and the worker did not end its reply"
            )
        body = aborted_reply(self._relay, stream=self.reply.is_stream)
        if self.reply.is_stream:
            self.reply.client.stream(body)
        else:
            self.reply.client.send(body)
