"""Decides when a call's legs, taken together, have succeeded or failed."""

import asyncio
import math
from time import perf_counter
from typing import Protocol

from tokenway_pipeline.building import Call
from tokenway_pipeline.engine import EngineCall
from tokenway_pipeline.engine_http import RelayBackend
from tokenway_pipeline.errors import EngineTimeoutError, StallError, TokenwayError, WorkerError
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.processing.sink import Sink
from tokenway_pipeline.settings import TimeLimits

# How long the workers get for their last messages, once the output is complete or aborted.
_SECONDS_FOR_OWED_OUTPUTS = 10.0
_SECONDS_FOR_FAREWELLS = 1.0


class OpenLeg(Protocol):
    worker: Worker
    role: Role
    call: EngineCall
    told_to_stop: bool

    def blame(self, error: WorkerError, *, is_certain: bool = True) -> None: ...


class Attempt:
    __slots__ = (
        "_began",
        "_call",
        "_ending_at",
        "_limits",
        "_timer",
        "aborted",
        "has_output",
        "heard",
        "open",
        "outcome",
        "sink",
        "waiting",
    )

    def __init__(self, call: Call, sink: Sink, limits: TimeLimits, waited: float) -> None:
        """`waited` is how much of the time for a first token is already spent."""
        self.sink = sink
        self.outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.open: list[OpenLeg] = []
        self.waiting = call.legs[1] if call.in_sequence else None  # until prefill has finished
        self.aborted = False
        self.has_output = False
        self.heard = self._began = perf_counter() - waited
        self._call = call
        self._limits = limits
        self._ending_at: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        patience = min(limits.first_token - waited, limits.between_tokens)
        self._check_clock_in(min(patience, self._request_time()))

    def abort(self, part_id: str | None = None) -> None:
        """End early, and keep what the workers have made so far."""
        engine_ids = self._call.engine_ids
        if self.aborted or (part_id is not None and part_id not in engine_ids):
            return
        if part_id is not None and len(engine_ids) > 1:
            for leg in self.open:
                if isinstance(leg.worker.backend, RelayBackend):
                    leg.worker.backend.abort_one(engine_ids[part_id])
            return
        self.aborted = True
        self.sink.stop_holding_back()
        for leg in self.open:
            leg.call.abort()
        self._await_last_messages()

    def go_on_with(self, leg: OpenLeg) -> None:
        self.waiting = None
        self.open.append(leg)
        self.sink.read_from(leg.call)

    def first_output(self, *, is_first_token: bool) -> None:
        self._call.placement.first_output(is_first_token=is_first_token and not self.aborted)

    def stopped(self, leg: OpenLeg, *, engine_stops_too: bool) -> None:
        """The sink has found the output's end before the engine reported one."""
        if self._ending_at is None and engine_stops_too:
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
        if not isinstance(error, EngineTimeoutError):
            leg.blame(error)
        elif not self.has_output:
            error.waited = perf_counter() - self._began
        self._settle(None if self.sink.has_everything() else error)

    def crashed(self, error: Exception) -> None:
        self._settle(error)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        for leg in self.open[::-1]:
            leg.call.cancel()
            self._drop(leg)

    def _drop(self, leg: OpenLeg) -> None:
        self.open.remove(leg)
        # The call refers back to its leg, and a cycle would keep the reply until a collection.
        del leg.call

    def _settle(self, error: Exception | None = None) -> None:
        if not self.outcome.done():
            if error is None:
                self.outcome.set_result(None)
            else:
                self.outcome.set_exception(error)
        self.close()

    def _await_last_messages(self) -> None:
        if self._ending_at is None and self.open:
            owed = any(self.sink.waits_for(leg.role) for leg in self.open)
            seconds = _SECONDS_FOR_OWED_OUTPUTS if owed else _SECONDS_FOR_FAREWELLS
            self._ending_at = perf_counter() + seconds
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
        if self._ending_at is not None:
            # A large whole reply can still be on its way.
            if self.sink.is_opaque and now - self.heard < _SECONDS_FOR_FAREWELLS:
                return self._check_clock_in(_SECONDS_FOR_FAREWELLS)
            return self._settle()
        if self._request_time() <= 0:
            message = f"the request took longer than {limits.request:g} s (--request-timeout-secs)"
            return self._settle(TokenwayError(504, message, code="timeout"))
        if self.sink.held_back or (self.sink.is_opaque and not self.has_output):
            self.heard = now
        patience = limits.between_tokens if self.has_output else limits.first_token
        if (left := self.heard + patience - now) > 0:
            return self._check_clock_in(min(left, limits.between_tokens, self._request_time()))
        error = StallError(patience)
        # Before the first token, either leg of a pair can be the one that keeps the other waiting.
        suspects = self.open[-1:] if self.has_output else self.open
        for leg in suspects:
            leg.blame(error, is_certain=len(suspects) == 1)
        return self._settle(error)
