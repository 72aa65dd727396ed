"""Stage 4: run a call's legs at once, and push their output into the sample's sink."""

import asyncio
from time import perf_counter

from tokenway_pipeline.building import Call, Leg
from tokenway_pipeline.engine import Finish, Logprobs
from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.processing.sink import Sink

# How long a worker gets for its last message, once the output itself is complete.
_LAST_MESSAGE_SECONDS = 5.0


async def dispatch(call: Call, into: Sink) -> None:
    """Returns when the sample is complete. However it ends, no leg is left running."""
    attempt = _Attempt(into)
    try:
        for leg in call.legs:
            attempt.start(leg)
        finish = await attempt.outcome
    finally:
        attempt.close()
    into.finish(finish)


class _Attempt:
    """Decides when the legs, taken together, have succeeded or failed."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.outcome: asyncio.Future[Finish] = asyncio.get_running_loop().create_future()
        self._open: list[_RunningLeg] = []
        self._finish: Finish | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def start(self, leg: Leg) -> None:
        self._open.append(_RunningLeg(leg, self))
        if leg.worker.role is not Role.PREFILL:
            self.sink.attach(leg.worker, self._open[-1].call)

    def stopped(self, leg: "_RunningLeg", stop: Finish) -> None:
        """The sink found the sample's end before the engine reported one."""
        expected = self._finish is None and leg.engine_stops_at(stop)
        self._finish = stop
        if expected:
            self._await_last_message(stop)
        elif self.sink.owed and leg.role is Role.REGULAR:
            leg.call.abort()
            self._await_last_message(stop)
        else:
            leg.call.cancel()
            self.finished(leg, stop)

    def finished(self, leg: "_RunningLeg", finish: Finish) -> None:
        self._open.remove(leg)
        if leg.role is not Role.PREFILL:
            self._finish = finish
        if finish.reason == "abort":  # The other leg would wait for this one in vain.
            self._settle(self._finish or Finish("abort"))
        elif self._finish is not None and self._open:
            self._await_last_message(self._finish)
        elif self._finish is not None:
            self._settle(self._finish)

    def failed(self, leg: "_RunningLeg", error: WorkerError) -> None:
        self._open.remove(leg)
        if self.sink.stop is not None and not self.sink.owed:
            self._settle(self.sink.stop)
        else:
            self.crashed(error)

    def crashed(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)
        self.close()

    def close(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        while self._open:
            self._open.pop().call.cancel()

    def _await_last_message(self, finish: Finish) -> None:
        if self._deadline is None:
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(_LAST_MESSAGE_SECONDS, self._settle, finish)

    def _settle(self, finish: Finish) -> None:
        if not self.outcome.done():
            self.outcome.set_result(finish)
        self.close()


class _RunningLeg:
    """Listens to one engine request."""

    __slots__ = ("_attempt", "_leg", "_sink", "call", "role")

    def __init__(self, leg: Leg, attempt: _Attempt) -> None:
        self._leg = leg
        self._attempt = attempt
        self._sink = attempt.sink
        self.role = leg.worker.role
        self.call = leg.worker.backend.generate(leg.request, self)

    def engine_stops_at(self, stop: Finish) -> bool:
        """Whether the engine is ending the request anyway, which spares it an abort."""
        sampling = self._leg.request.sampling
        return not sampling.ignore_eos and (
            stop.matched in self._leg.worker.profile.eos_ids
            or stop.matched in sampling.stop_token_ids
        )

    def on_prompt(self, cached_tokens: int, logprobs: Logprobs | None) -> None:
        # A decode worker never ran the prompt, so whatever it says about its logprobs is void.
        self._sink.prompt(cached_tokens, None if self.role is Role.DECODE else logprobs)

    def on_tokens(self, ids: list[int], logprobs: Logprobs | None) -> None:
        if self.role is Role.PREFILL:  # Decode's output starts with this same token.
            return
        sink = self._sink
        began = perf_counter()
        try:
            sink.tokens(ids, logprobs)
        except Exception as error:  # Ours to report, not the transport's.
            self._attempt.crashed(error)
            return
        sink.seconds += perf_counter() - began
        if sink.stop is not None and ids:
            self._attempt.stopped(self, sink.stop)

    def on_finish(self, finish: Finish) -> None:
        self._attempt.finished(self, finish)

    def on_error(self, error: WorkerError) -> None:
        self._attempt.failed(self, error)
