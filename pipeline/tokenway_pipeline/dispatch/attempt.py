"""One attempt at a job: a state machine that decides when its legs have succeeded or failed.

Theory of operation. An attempt has a leg for each worker of its placement. The legs report what
they hear from inside the socket's callback, and the attempt settles `outcome` once, which wakes
the task in `dispatch`. Its state says what it waits for, and so which time limit applies:

WAITING     The leg that generates has sent nothing. The limit is that of the first token.
GENERATING  Output flows. The limit is that between two tokens.
ENDING      The output is complete or aborted, but legs are still open. Their last messages may
            hold rows or logprobs that the reply needs, so they get a short while to send them.
            When that runs out the attempt succeeds, with what it has.
SETTLED     `outcome` is set, and every leg that was open is cancelled.

An attempt never goes back, and an event that `_TRANSITIONS` does not list for a state changes
nothing. A leg's failure or silence fails the attempt, unless the sink already has everything or
the attempt was aborted. An abort is no state of its own: it leads to ENDING, and marks the reply. A
retraction is an abort after which the retry loop may go on.

Only a leg's end confirms an abort. A leg that is still open when an aborted attempt settles is not
cancelled: it repeats its abort, and keeps the attempt among the traffic's running ones, so that a
trainer is not told that the worker is idle.
"""

import asyncio
import math
from collections.abc import Container, Sequence
from enum import IntEnum, auto
from time import perf_counter
from typing import Protocol

from tokenway_pipeline.base.errors import (
    EngineTimeoutError,
    RemovedError,
    StallError,
    TokenwayError,
    WorkerError,
)
from tokenway_pipeline.base.settings import TimeLimits
from tokenway_pipeline.building import Call
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.fleet.health import FailedRequests, Health
from tokenway_pipeline.ports.engine import EngineCall
from tokenway_pipeline.preparation.prepared import Job
from tokenway_pipeline.processing.sink import Sink
from tokenway_pipeline.traffic import Ticket

# How long the workers get for their last messages, once the output is complete or aborted.
_SECONDS_FOR_OWED_OUTPUTS = 10.0
_SECONDS_FOR_FAREWELLS = 1.0
_SECONDS_TO_REPEAT_ABORTS = 600.0
# A leg that fails after this long, in a pair that is still silent, may have given up on the other.
_SECONDS_WAITING_FOR_PARTNER = 1.0


def took_too_long(limits: TimeLimits) -> TokenwayError:
    message = f"the request took longer than {limits.request:g} s (--request-timeout-secs)"
    return TokenwayError(504, message, code="timeout")


class RetractedError(Exception):
    """The attempt was taken off its workers before the output had ended."""


class State(IntEnum):
    WAITING = auto()
    GENERATING = auto()
    ENDING = auto()
    SETTLED = auto()


class Event(IntEnum):
    FIRST_OUTPUT = auto()  # from the leg that generates
    OUTPUT_OVER = auto()  # a stop, an abort, or the end of the leg that generates
    OUTCOME_KNOWN = auto()  # the last leg ended, one failed, or a time limit ran out


_TRANSITIONS = {
    (State.WAITING, Event.FIRST_OUTPUT): State.GENERATING,
    (State.WAITING, Event.OUTPUT_OVER): State.ENDING,
    (State.WAITING, Event.OUTCOME_KNOWN): State.SETTLED,
    (State.GENERATING, Event.OUTPUT_OVER): State.ENDING,
    (State.GENERATING, Event.OUTCOME_KNOWN): State.SETTLED,
    (State.ENDING, Event.OUTCOME_KNOWN): State.SETTLED,
}


class OpenLeg(Protocol):
    worker: Worker
    role: Role
    call: EngineCall
    told_to_stop: bool
    is_trial: bool

    def blame(self, error: WorkerError) -> None: ...

    def abort_part(self, engine_id: str) -> None:
        """Abort one prompt of a batch, and leave the others running."""


class Attempt:
    __slots__ = (
        "_began",
        "_call",
        "_limits",
        "_running",
        "_timer",
        "_unconfirmed",
        "aborted",
        "heard",
        "is_receiving_rows",
        "next_leg",
        "open",
        "outcome",
        "retracted",
        "sink",
        "state",
    )

    def __init__(
        self, call: Call, sink: Sink, ticket: Ticket, limits: TimeLimits, waited: float
    ) -> None:
        """`waited` is how much of the time for a first token is already spent."""
        self.sink = sink
        self.outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.open: list[OpenLeg] = []
        self.next_leg = call.legs[1] if call.in_sequence else None  # until prefill has finished
        self.aborted = self.retracted = self.is_receiving_rows = False
        self.state = State.WAITING
        self.heard = self._began = perf_counter() - waited
        self._call = call
        self._limits = limits
        self._timer: asyncio.TimerHandle | None = None
        self._unconfirmed: Sequence[OpenLeg] = ()
        self._running = ticket.traffic.running
        self._running[self], ticket.has_run = ticket, True
        patience = min(limits.first_token - waited, limits.between_tokens)
        self._check_clock_in(min(patience, self._request_time()))

    @property
    def job(self) -> Job:
        return self._call.placement.job

    @property
    def job_id(self) -> str:
        return self.job.id

    @property
    def worker_urls(self) -> list[str]:
        legs = self.open or self._unconfirmed
        return [leg.worker.url for leg in legs] or [leg.worker.url for leg in self._call.legs]

    @property
    def healths(self) -> list[Health]:
        return [worker.health for worker in self._call.placement.workers]

    @property
    def failed_requests(self) -> FailedRequests:
        return self.job.pool.failed_requests

    @property
    def unread_since(self) -> float | None:
        return self.sink.held_since if self.sink.held_back and not self.aborted else None

    def retract(self) -> None:
        if self.state < State.ENDING:
            self.retracted = True
            self.abort()

    def leave(self, removed: Container[Health]) -> bool:
        for leg in self._unconfirmed:
            if leg.worker.health in removed:
                leg.call.cancel()
                self.ended_late(leg)
        for leg in self.open:
            if leg.worker.health in removed:
                leg.call.cancel()
                self.failed(leg, RemovedError())
                return True
        if self.next_leg and self.open and self.next_leg.worker.health in removed:
            self._settle(None if self.aborted else RemovedError())
            return True
        return False

    def abort(self, part_id: str | None = None) -> None:
        """End early, and keep what the workers have made so far."""
        engine_ids = self._call.engine_ids
        if self.aborted or (part_id is not None and part_id not in engine_ids):
            return
        if part_id is not None and len(engine_ids) > 1:
            for leg in self.open:
                leg.abort_part(engine_ids[part_id])
            return
        self.aborted = True
        self.sink.stop_holding_back()
        for leg in self.open:
            leg.call.abort()
        self._await_last_messages()

    def go_on_with(self, leg: OpenLeg) -> None:
        self.next_leg = None
        self.open.append(leg)
        self.sink.read_from(leg.call)

    def first_output(self, *, is_first_token: bool) -> None:
        self._call.placement.first_output(is_first_token=is_first_token and not self.aborted)

    def generating(self) -> None:
        self._move(Event.FIRST_OUTPUT)

    def stopped(self, leg: OpenLeg, *, engine_stops_too: bool) -> None:
        """The sink has found the output's end before the engine reported one."""
        if self.state is not State.ENDING and engine_stops_too:
            self._await_last_messages()
        elif not self.sink.waits_for(leg.role):
            leg.call.cancel()
            self.finished(leg, aborted=False)
        elif not leg.told_to_stop:
            leg.told_to_stop = True
            leg.call.abort()
            self._await_last_messages()

    def finished(self, leg: OpenLeg, *, aborted: bool) -> None:
        self._drop(leg)
        leg.worker.health.succeeded()
        if aborted:  # The other leg would wait for this one in vain.
            self.abort()
        if not self.open:
            self._settle()
        elif leg.role is not Role.PREFILL:
            self._await_last_messages()

    def failed(self, leg: OpenLeg, error: WorkerError) -> None:
        self._drop(leg)
        if self.aborted:  # Some servers answer an abort with an error.
            if not self.open:
                self._settle()
            return
        waited = perf_counter() - self._began if self.state is State.WAITING else 0.0
        if isinstance(error, EngineTimeoutError):
            error.waited = waited
        # 503 is a lost connection, or a worker that is shutting down.
        elif (
            self.open and waited > _SECONDS_WAITING_FOR_PARTNER and error.status in (500, 502, 504)
        ):
            leg.worker.health.doubt()
            self._blame_silent_pair(leg, self.open[0], error)
        elif not isinstance(error, RemovedError):
            leg.blame(error)
        self._settle(None if self.sink.has_everything() else error)

    def crashed(self, error: Exception) -> None:
        self._settle(error)

    def ended_late(self, leg: OpenLeg) -> None:
        """A leg has ended that is no longer open."""
        if leg in self._unconfirmed:
            self._unconfirmed = [other for other in self._unconfirmed if other is not leg]
            del leg.call
            if not self._unconfirmed:
                self._give_up_on_aborts()

    def close(self) -> None:
        """Its task is done with it."""
        self._cancel_legs()
        if self._unconfirmed:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_SECONDS_TO_REPEAT_ABORTS, self._give_up_on_aborts)
        else:
            self._running.pop(self, None)

    def _give_up_on_aborts(self) -> None:
        self.open, self._unconfirmed = list(self._unconfirmed), ()
        self.close()

    def _cancel_legs(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        for leg in self.open[::-1]:
            leg.call.cancel()
            self._drop(leg)

    def _move(self, event: Event) -> bool:
        """Whether the event changed the state."""
        before, self.state = self.state, _TRANSITIONS.get((self.state, event), self.state)
        return self.state is not before

    def _drop(self, leg: OpenLeg) -> None:
        self.open.remove(leg)
        # The call refers back to its leg, and a cycle would keep the reply until a collection.
        del leg.call

    def _settle(self, error: Exception | None = None) -> None:
        # The outcome is cancelled with the task, when the client hangs up.
        if self._move(Event.OUTCOME_KNOWN) and not self.outcome.cancelled():
            if error is None:
                self.outcome.set_result(None)
            else:
                self.outcome.set_exception(error)
        self._cancel_legs()

    def _await_last_messages(self) -> None:
        if self.open and self._move(Event.OUTPUT_OVER):
            # After an abort, the last message brings the tokens that had not been sent yet.
            owed = any(
                self.sink.waits_for(leg.role) or (self.aborted and leg.role is not Role.PREFILL)
                for leg in self.open
            )
            seconds = _SECONDS_FOR_OWED_OUTPUTS if owed else _SECONDS_FOR_FAREWELLS
            self._check_clock_in(seconds)

    def _request_time(self) -> float:
        return self.sink.reply.arrived + self._limits.request - perf_counter()

    def _check_clock_in(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if seconds < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds + 0.002, self._check_clock)

    def _check_clock(self) -> None:
        """One lazy timer serves every limit, so that a token only has to note the time."""
        now, limits = perf_counter(), self._limits
        has_output = self.state is State.GENERATING
        if self.state is State.ENDING:
            # A large whole reply can still be on its way.
            if self.sink.is_opaque and now - self.heard < _SECONDS_FOR_FAREWELLS:
                return self._check_clock_in(_SECONDS_FOR_FAREWELLS)
            if self.is_receiving_rows and now - self.heard < _SECONDS_FOR_OWED_OUTPUTS:
                return self._check_clock_in(_SECONDS_FOR_FAREWELLS)
            if self.aborted and self.sink.is_abortable_by_id:
                self.open, self._unconfirmed = [], self.open
            return self._settle()
        if self._request_time() <= 0:
            return self._settle(took_too_long(limits))
        if self.sink.held_back or (self.sink.is_opaque and not has_output):
            self.heard = now
        patience = limits.between_tokens if has_output else limits.first_token
        if (left := self.heard + patience - now) > 0:
            return self._check_clock_in(min(left, limits.between_tokens, self._request_time()))
        error = StallError(patience)
        if len(self.open) > 1 and not has_output:
            self._blame_silent_pair(self.open[0], self.open[1], error)
        elif self.open:
            self.open[-1].blame(error)
        return self._settle(None if self.sink.has_everything() else error)

    def _blame_silent_pair(self, one: OpenLeg, other: OpenLeg, error: WorkerError) -> None:
        """Either can keep the other waiting. A worker that serves others meanwhile is cleared."""
        # Output from early in the wait may be the last that a worker sent before it froze.
        halfway = (self._began + perf_counter()) / 2
        silent = [leg for leg in (one, other) if leg.worker.health.heard < halfway]
        if len(silent) == 1:
            silent[0].blame(error)
            return
        for leg, partner in (one, other), (other, one):
            error.worker_urls.append(leg.worker.url)
            health, request = leg.worker.health, self.sink.reply.fingerprint
            health.suspected.set()
            if silent:
                health.fell_silent(partner.worker.health, request, trial=leg.is_trial)
