"""Listens to one engine request, and tells the sink and the attempt what it hears."""

from collections.abc import Sequence
from time import perf_counter
from typing import cast

from tokenway_pipeline.base.errors import OwnFaultError, TooLargeError, WorkerError
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.building import Leg
from tokenway_pipeline.dispatch.attempt import Attempt
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import (
    Backend,
    EngineCall,
    EngineRequest,
    Finish,
    Logprobs,
    RequestKind,
    UnreadTokens,
)
from tokenway_pipeline.processing.sample_sink import SampleSink

_TENSORS = (
    Feature.ROUTED_EXPERTS,
    Feature.INDEXER_TOPK,
    Feature.HIDDEN_STATES,
    Feature.SAMPLING_MASK,
)


class OfferedStopsError(Exception):
    """The worker may have refused its stop strings, or has stopped where the router would not."""


class RunningLeg:
    __slots__ = (
        "_attempt",
        "_health",
        "_is_silent",
        "_is_stream",
        "call",
        "is_trial",
        "role",
        "told_to_stop",
        "worker",
    )
    call: EngineCall

    def __init__(self, worker: Worker, attempt: Attempt) -> None:
        self.worker = worker
        self.role = worker.role
        self.told_to_stop = False
        self._attempt = attempt
        self._health = worker.health
        self.is_trial = worker.health.begin_request()
        self._is_silent = True
        self._is_stream = False  # whether an HTTP worker sends each token as it comes

    def on_error(self, error: WorkerError) -> None:
        if self in self._attempt.open:
            self._attempt.failed(self, error)
        else:
            self._attempt.ended_late(self)

    def blame(self, error: WorkerError) -> None:
        error.worker_urls.append(self.worker.url)
        if isinstance(error, OwnFaultError):
            return
        if error.status >= 500:
            attempt = self._attempt
            request = attempt.sink.reply.fingerprint
            attempt.failed_requests.count(request, self._health, trial=self.is_trial)
        else:  # It answered, so it is well.
            self._pass_trial()

    def abort_part(self, engine_id: str) -> None:
        self.call.abort()

    def _give_up(self, error: WorkerError) -> None:
        """The call is still running, and what it sends is of no use."""
        if self in self._attempt.open:
            self.call.cancel()
            self._attempt.failed(self, error)

    def _note_output(self, ids: Sequence[int] = ()) -> None:
        self._attempt.heard = self._health.heard = perf_counter()
        if self._is_silent:
            self._is_silent = False
            self._pass_trial()
            if self._health.silent_with:
                self._health.answered(self._attempt.healths, self._attempt.failed_requests)
            self._attempt.first_output(is_first_token=self._is_stream or len(ids) == 1)

    def _pass_trial(self) -> None:
        if self.is_trial:
            self.is_trial = False
            self._health.passed_trial()


class SampleLeg(RunningLeg):
    __slots__ = ("_generates", "_request", "_sink")

    def __init__(self, leg: Leg, attempt: Attempt) -> None:
        worker, request = leg.worker, cast(EngineRequest, leg.request)
        super().__init__(worker, attempt)
        self._request = request
        self._generates = worker.role is not Role.PREFILL
        self._sink = cast(SampleSink, attempt.sink)
        self.call = cast(Backend, worker.backend).generate(request, self)

    def on_prompt(
        self, cached_tokens: int, logprobs: Logprobs | None, weight_version: str | None
    ) -> None:
        if self not in self._attempt.open:
            return
        # A decode worker never ran the prompt, so whatever it says about its logprobs is void.
        self._sink.prompt(cached_tokens, None if self.role is Role.DECODE else logprobs)
        if weight_version and self.role is not Role.PREFILL:
            try:
                self._sink.made_by(weight_version)
            except WorkerError as error:
                error.worker_urls.append(self.worker.url)
                self._attempt.crashed(error)

    def on_prompt_length(self, tokens: int) -> None:
        try:
            if 0 < tokens <= len(self._request.prompt_ids):  # As a model for text alone would.
                raise WorkerError(400, "the worker did not read the request's images")
            if tokens:
                self._sink.prompt_length(tokens)
        except WorkerError as error:
            self._give_up(error)

    def on_tokens(self, ids: list[int], logprobs: Logprobs | None) -> None:
        attempt, sink = self._attempt, self._sink
        began = attempt.heard = self._health.heard = perf_counter()
        if self._is_silent and attempt.open:
            self._note_output(ids)
            if self._generates:
                attempt.generating()
        # Decode's output starts with the same token as prefill's.
        if not (self._generates and attempt.open):
            return
        try:
            sink.tokens(ids, logprobs)
        except WorkerError as error:
            self._give_up(error)
            return
        except Exception as error:  # Ours to report, not the transport's.
            attempt.crashed(error)
            return
        sink.seconds += perf_counter() - began
        if sink.stop is not None and ids and self in attempt.open:
            attempt.stopped(self, engine_stops_too=self._engine_stops_at(sink.stop))

    def can_wait_for(self, unread: UnreadTokens) -> bool:
        attempt, sink = self._attempt, self._sink
        attempt.heard = self._health.heard = perf_counter()
        is_new = sink.unread is not unread and self._generates and attempt.open
        if is_new and sink.can_wait(self._engine_stop_ids()):
            sink.unread = unread
        return sink.unread is unread

    def on_rows_arriving(self) -> None:
        self._attempt.is_receiving_rows = True
        self._note_output()

    def on_error(self, error: WorkerError) -> None:
        if isinstance(error, TooLargeError) and (fields := self._fields_that_fill(error)):
            error.param, error.message = fields[0], f"{', '.join(fields)}: {error.message}"
        elif error.status == 400 and self._is_silent and self._was_offered_stops():
            self.blame(error)
            self._attempt.crashed(OfferedStopsError(error.message))
        super().on_error(error)

    def on_finish(self, finish: Finish) -> None:
        attempt = self._attempt
        if self in attempt.open:
            self._note_output()
            if self._sink.stop is None and self._is_offered_stop(finish):
                if not attempt.aborted:
                    attempt.crashed(OfferedStopsError("it stopped where the router found no stop"))
                    return
                finish = replace(finish, reason="abort", matched=None)
            self._sink.leg_finished(self.role, finish)
            aborted = finish.reason == "abort" and not self.told_to_stop
            if attempt.next_leg and not (aborted or attempt.aborted):
                attempt.go_on_with(SampleLeg(attempt.next_leg.after(finish), attempt))
            attempt.finished(self, aborted=aborted)
        else:
            attempt.ended_late(self)

    def _fields_that_fill(self, error: TooLargeError) -> list[str]:
        job, kinds = self._attempt.job, _TENSORS if error.is_reply else (Feature.IMAGES,)
        fields = [field for field, feature in job.needs.items() if feature in kinds]
        if error.is_reply and (logprobs := self._request.logprobs):
            is_native = self._request.sampling.kind is RequestKind.NATIVE
            own_name = "top_logprobs_num" if logprobs.top else "return_logprob"
            fields.append(own_name if is_native else "logprobs")
        return fields

    def _was_offered_stops(self) -> bool:
        """Only to save messages. Stored rows cannot be cut, so there the worker decides."""
        extras = self._request.extras
        return bool(self._request.stop_strings) and not (extras and extras.via_store)

    def _is_offered_stop(self, finish: Finish) -> bool:
        return finish.matched in self._request.stop_strings and self._was_offered_stops()

    def _engine_stops_at(self, stop: Finish) -> bool:
        """If the engine is ending the request anyway, it is spared an abort."""
        request = self._request
        if stop.matched in request.stop_strings:
            # It can miss a string, and must not run on while its rows are waited for.
            return not (self._was_offered_stops() and self._sink.waits_for(self.role))
        return stop.matched in self._engine_stop_ids()

    def _engine_stop_ids(self) -> frozenset[int]:
        sampling = self._request.sampling
        if sampling.ignore_eos:
            return frozenset()
        return self.worker.profile.eos_ids.union(sampling.stop_token_ids)
