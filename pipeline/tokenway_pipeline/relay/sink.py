"""Takes the bytes of an HTTP worker, or of a pair, into a streamed or a whole body."""

import asyncio
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import TYPE_CHECKING, cast

from tokenway_pipeline.base.errors import TokenwayError, WorkerError
from tokenway_pipeline.base.lazy_bytes import PIECE_BYTES, ReplyBytes
from tokenway_pipeline.building import Call, Leg
from tokenway_pipeline.dispatch.attempt import Attempt
from tokenway_pipeline.dispatch.legs import RunningLeg
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import EngineCall
from tokenway_pipeline.ports.engine_http import RelayBackend, RelayRequest
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.sink import Sink
from tokenway_pipeline.relay.cutting import PieceCutter
from tokenway_pipeline.relay.documents import OpeningError
from tokenway_pipeline.relay.editor import Editor
from tokenway_pipeline.relay.events import is_done
from tokenway_pipeline.relay.replies import StreamedBody, WholeBody

if TYPE_CHECKING:
    from tokenway_pipeline.relay.job import RelayJob


class RelaySink(Sink):
    _editor: Editor
    _body: StreamedBody | WholeBody  # from the worker's head on, which says what follows
    _aborts_by_hanging_up: bool

    def __init__(self, relay: "RelayJob", reply: Reply) -> None:
        super().__init__(reply)
        reply.leave_to_the_worker()
        self.is_opaque = not reply.is_stream
        self.is_abortable_by_id = relay.count <= relay.prompts
        self._relay = relay
        self._stream: StreamedBody | None = None  # the body, if it is one
        self._prefill: list[bytes] = []
        self._prefill_aborted: bool | None = None  # None until its reply is read
        self._prefill_streams = self._owes_prefill = self._is_complete = False

    def begin(self, call: Call, source: EngineCall) -> None:
        super().begin(call, source)
        self._editor = Editor(self._relay, self.reply, call.engine_ids, pair=len(call.legs) > 1)
        self._owes_prefill = self._editor.merges
        self._aborts_by_hanging_up = Feature.OPENAI_HTTP in call.legs[0].worker.profile.features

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

    def long_reading(self, role: Role) -> Callable[[], object] | None:
        """Work for a thread, which `leg_finished` and `finish` would otherwise do on the loop."""
        if role is Role.PREFILL:
            return self._read_prefill if sum(map(len, self._prefill)) > PIECE_BYTES else None
        if isinstance(body := self._body, WholeBody) and body.is_long_to_read():
            body.take(body.flush(), self._owes_prefill)
            return body.read
        return None

    def _read_prefill(self) -> bool:
        if self._prefill_aborted is None:
            cutter = PieceCutter()
            pieces, self._prefill = [*map(cutter.feed, self._prefill), cutter.flush()], []
            self._prefill_aborted = self._editor.read_prefill(pieces, stream=self._prefill_streams)
        return self._prefill_aborted

    def leg_finished(self, role: Role) -> bool:
        """Whether the leg was aborted, where the other must hear of that."""
        if role is Role.PREFILL:
            aborted = self._read_prefill()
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
        self.obstacle = "it was relayed from an HTTP worker, so the router has no token ids"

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

    def _show(self, events: ReplyBytes) -> None:
        if not self.has_shown:
            self._first_output = self.reply.note_first_token(), 1
            self.has_shown = True
        if not self._write(events):
            self._hold_back()

    def _finish_unanswered(self) -> None:
        relay = self._relay
        if self.has_shown and self._stream:
            latest = b"".join(self._stream.latest)
            if self._aborts_by_hanging_up and (ending := relay.rules.aborted_ending(relay, latest)):
                self._write(ending)
                return
            raise TokenwayError(
                504, "the request was aborted, and the worker did not end its reply"
            )
        body = relay.rules.aborted_reply(relay, stream=self.reply.is_stream)
        if self.reply.is_stream:
            self.reply.client.stream(body)
        else:
            self.reply.client.send(body)


class RelayLeg(RunningLeg):
    __slots__ = ("_sink",)

    def __init__(self, leg: Leg, attempt: Attempt) -> None:
        worker, request = leg.worker, cast(RelayRequest, leg.request)
        super().__init__(worker, attempt)
        self._sink = cast(RelaySink, attempt.sink)
        self.call = cast(RelayBackend, worker.backend).relay(request, self)

    def abort_part(self, engine_id: str) -> None:
        cast(RelayBackend, self.worker.backend).abort_one(engine_id)

    def on_head(self, status: int, headers: Mapping[str, str], is_stream: bool) -> None:
        self._is_stream = is_stream and status == 200
        self._sink.head(self.role, status, headers, is_stream)

    def on_data(self, data: bytes) -> None:
        if not self._attempt.open:
            return
        began = perf_counter()
        try:
            self._sink.data(self.role, data)
        except OpeningError as error:
            self._give_up(error)
            return
        except Exception as error:
            self._attempt.crashed(error)
        if self._is_silent:
            if self.role is not Role.PREFILL:
                self._attempt.generating()
            self._note_output()
        now = self._attempt.heard = self._health.heard = perf_counter()
        self._sink.seconds += now - began

    def on_end(self) -> None:
        if self._attempt.open and (read := self._sink.long_reading(self.role)):
            asyncio.get_running_loop().run_in_executor(None, read).add_done_callback(self._end)
        else:
            self._end()

    def _end(self, reading: asyncio.Future[object] | None = None) -> None:
        failure = reading and reading.exception()
        if not self._attempt.open:
            self._attempt.ended_late(self)
            return
        try:
            if failure:
                raise failure
            aborted = self._sink.leg_finished(self.role)
        except WorkerError as error:
            self.on_error(error)
        except Exception as error:
            self._attempt.crashed(error)
        else:
            self._attempt.finished(self, aborted=aborted)
