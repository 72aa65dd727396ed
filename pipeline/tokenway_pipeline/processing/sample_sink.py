"""Takes one sample's engine output through the stop decoder and the parser, to its writer.

The sink outlives an attempt. After a failure or a retraction it says what is left to do, and takes
the next attempt's output as more of the same: one decoder, one parser and one writer see it all.
"""

from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.building import Call
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model.formats import Content
from tokenway_pipeline.model.formats.parsed_output import Piece
from tokenway_pipeline.ports.engine import (
    EngineCall,
    EngineRequest,
    Finish,
    Logprobs,
    Rows,
    UnreadTokens,
)
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.checks import (
    Fault,
    after_rows,
    check_tokens,
    settle_rows,
    stray_id,
)
from tokenway_pipeline.processing.parsing import SampleParser
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.resuming import CannotResumeError, sampled_on
from tokenway_pipeline.processing.sink import Sink
from tokenway_pipeline.processing.stop_decoder import StopDecoder

_TOKENS_PARSED_AT_ONCE = 1024


class SampleSink(Sink):
    __slots__ = (
        "_checks",
        "_decoder",
        "_features",
        "_finishes",
        "_gathers",
        "_ids",
        "_output",
        "_owes_prompt",
        "_parse_at",
        "_parser",
        "_pieces",
        "_resumed_at",
        "_retracted_at",
        "_rows",
        "_sample",
        "_sampling",
        "_streams",
        "_texts",
        "_vocab_size",
        "_writer",
        "stop",
        "unread",
    )

    def __init__(self, sample: Sample, reply: Reply) -> None:
        super().__init__(reply)
        self._sample = sample
        self._sampling = sample.sampling  # with the defaults of the worker that began the output
        self._features: frozenset[Feature] = frozenset()  # of that worker
        self._writer = reply.sample_writer(sample)
        self._output = reply.output_for(self._writer)
        self._streams = reply.is_stream
        self._vocab_size = max(sample.model.vocab_size, sample.model.tokenizer.size)
        self._decoder = StopDecoder(sample)
        self._parser = SampleParser(sample, sample.parsing) if sample.parsing else None
        self._writer.parser = self._parser
        self._texts: list[str] = []  # of a whole reply, which is parsed in few goes
        self._pieces: Sequence[Piece] = ()
        self._parse_at = _TOKENS_PARSED_AT_ONCE
        self._checks = sample.logprobs is not None or sample.extras is not None
        self._ids = self._writer.arrived_ids
        self._resumed_at = self._retracted_at = 0  # in tokens
        self._rows: Mapping[str, Rows] = {}  # from earlier attempts
        self._finishes: dict[Role, Finish] = {}
        # Events wait while the prompt's logprobs are to come, so that the stream opens with them.
        self._owes_prompt = sample.logprobs is not None and sample.logprobs.prompt_start is not None
        self._gathers = self._owes_prompt  # also while a cumulative stream's client is behind
        # The sample's end, when the router has found one. Later tokens are dropped.
        self.stop: Finish | None = None
        self.unread: UnreadTokens | None = None  # what the leg that generates has put by

    def begin(self, call: Call, source: EngineCall) -> None:
        super().begin(call, source)
        self._finishes = {}
        self._resumed_at = len(self._ids)
        leg = call.legs[-1]
        self._writer.label(self._resumed_at, leg.worker.profile.weight_version)
        if self._ids:
            self._writer.resumed += self._resumed_at != self._retracted_at
        else:
            assert isinstance(leg.request, EngineRequest)
            self._sampling = self._writer.sampling = leg.request.sampling
            self._features = leg.worker.profile.features

    def prompt(self, cached_tokens: int, logprobs: Logprobs | None) -> None:
        if not self._resumed_at:
            self._writer.cached_tokens = max(self._writer.cached_tokens, cached_tokens)
        if logprobs is not None and self._owes_prompt:
            self._writer.prompt_logprobs = logprobs
            self._owes_prompt = self._gathers = False

    def prompt_length(self, tokens: int) -> None:
        """The worker's count, which alone includes the tokens of the images."""
        if not self._resumed_at:
            self._writer.prompt_tokens = tokens
        elif tokens != (expected := self._writer.prompt_tokens + self._resumed_at):
            cause = f"the worker that took over read {tokens} tokens in place of {expected}"
            raise WorkerError(502, cause)

    def made_by(self, weight_version: str) -> None:
        """The worker's own word outranks what it said when the router last asked."""
        if weight_version == self._writer.weight_version:
            return
        if self._resumed_at == len(self._ids) != self._retracted_at:
            raise WorkerError(502, f"the worker that took over has weights {weight_version!r}")
        self._writer.label(len(self._ids), weight_version)

    def can_wait(self, engine_stop_ids: frozenset[int]) -> bool:
        """Whether tokens may stay unread: nobody waits for them, and the engine stops by itself."""
        stops, extras, logprobs = self._sample.stops, self._sample.extras, self._sample.logprobs
        # With a row for each token, one message is already as much as the loop should read at once.
        if (logprobs and (logprobs.top or logprobs.token_ids)) or (extras and extras.sampling_mask):
            return False
        is_patient = not (self._streams or self._owes_prompt or stops.strings)
        return is_patient and stops.token_ids <= engine_stop_ids

    def tokens(self, ids: list[int], logprobs: Logprobs | None) -> None:
        vocab_size = self._vocab_size
        for token_id in ids:  # Quicker than `min` and `max`, for one id and for many.
            if token_id >= vocab_size or token_id < 0:
                self._refuse("output_ids", token_id)
        if self._checks and logprobs and (stray := stray_id(logprobs, vocab_size)) is not None:
            self._refuse("output_top_logprobs", stray)
        if ids and not self._ids:
            self._first_output = self.reply.note_first_token(), len(ids)
        self._ids.fromlist(ids)
        if self.stop is not None:
            return
        if self._checks and ids and (fault := check_tokens(self._sample, ids, logprobs)):
            self.reply.mismatch(self._sample.id, *fault)
        decoder, writer = self._decoder, self._writer
        text = decoder.feed(ids)
        if decoder.stop is not None:
            self.stop = decoder.stop
            kept = decoder.count - writer.completion_tokens
            ids, logprobs = ids[:kept], logprobs and logprobs.first(kept)
        writer.completion_tokens = decoder.count
        if not self._streams:
            self._texts.append(text)
            if decoder.count >= self._parse_at and self._parser is not None:
                self._parse_so_far()
            self._output.add((), ids, logprobs)
            return
        pieces = self._pieces_of(text)
        if self._gathers:
            self._output.add(pieces, ids, logprobs)
        elif events := self._output.add_as_events(pieces, ids, logprobs):
            self.has_shown = True
            if not self._write(events):
                self._wait_for_the_client()

    def _parse_so_far(self) -> None:
        """All of a long tool call at once would hold up the loop."""
        text, self._texts = "".join(self._texts), []
        self._pieces = [*self._pieces, *self._pieces_of(text)]
        self._parse_at = self._decoder.count + _TOKENS_PARSED_AT_ONCE

    def _wait_for_the_client(self) -> None:
        self._hold_back()
        # The tokens that are already on their way would each repeat the whole output.
        if self._writer.is_cumulative:
            self._gathers = True
            self.reply.client.when_drained(self._catch_up)

    def _catch_up(self) -> None:
        self._gathers = False
        is_open = self._writer.finish is None
        if is_open and (events := self._writer.events()) and not self._write(events):
            self._wait_for_the_client()

    def end(self, call: Call, last_heard: float) -> None:
        """An error can follow, and the tokens before it must not be lost."""
        try:
            if self.unread is not None and self.unread.count:
                with suppress(WorkerError):  # They are refused, and the earlier ones stand.
                    self.tokens(*self.unread.take())
        finally:
            self.unread = None
            super().end(call, last_heard)
        if self._gathers and self.has_shown and not self.has_everything():
            self._write(self._writer.events())

    def new_ids(self) -> Sequence[int]:
        return self._ids[self._resumed_at :]

    def leg_finished(self, role: Role, finish: Finish) -> None:
        self._finishes[role] = finish
        if role is not Role.PREFILL:
            for span in finish.weight_versions:
                self._writer.label(self._resumed_at + span.start, span.version)

    def waits_for(self, role: Role) -> bool:
        return role not in self._finishes and (
            self._wants_rows() or (self._owes_prompt and role is not Role.DECODE)
        )

    def has_everything(self) -> bool:
        if self._owes_prompt or self._wants_rows():
            return False
        return self.has_ended() or self._reported() is not None

    def has_ended(self) -> bool:
        return self._own_end() is not None

    def remainder(self) -> Sample | None:
        if not self._ids:
            return None
        has_rows, extras = self._keep_rows(), self._sample.extras
        # An engine has no hidden states for a prefix that it has cached.
        if not has_rows and extras is not None and extras.hidden_states:
            self.obstacle = "its hidden states were lost"
            return None
        if self._retracted_at == len(self._ids):
            return self._rest(None)
        return self._rest(self._writer.weight_version)

    def remainder_for_new_weights(self) -> Sample | None:
        if not self._ids:
            self._finishes = {}
            return replace(self._sample, relay=None)
        # Other weights would choose other experts for the tokens so far.
        if not self._keep_rows():
            return None
        self._retracted_at = len(self._ids)
        return self._rest(None)

    def _rest(self, weight_version: str | None) -> Sample | None:
        try:
            return self._continued(weight_version)
        except CannotResumeError as error:
            self.obstacle = str(error)
            return None

    def _continued(self, weight_version: str | None) -> Sample:
        sample, ids = self._sample, self._ids[: self._writer.completion_tokens]
        if self._owes_prompt:
            raise CannotResumeError("the prompt's logprobs were lost")
        if sample.extras is not None and sample.extras.via_store:
            raise CannotResumeError("the request sets return_outputs_via_store")
        if self.stop is None:
            sample = sampled_on(sample, self._sampling, ids, self._features)
            sampling = sample.sampling
        elif self._wants_rows():
            # Only rows are owed. The engine reads all tokens but the last, and its own is dropped.
            ids, sampling = ids[:-1], replace(self._sampling, max_new_tokens=1, min_new_tokens=0)
        else:
            raise CannotResumeError("its output had already ended")
        return replace(
            sample,
            prompt_ids=array("I", sample.prompt_ids) + ids,
            # One output is sampled in one way, whichever worker ends it.
            sampling=replace(sampling, kind=None),
            logprobs=sample.logprobs and replace(sample.logprobs, prompt_start=None),
            extras=sample.extras and after_rows(sample.extras, self._rows),
            relay=None,
            weight_version=weight_version,
        )

    def _keep_rows(self) -> bool:
        """Closes an attempt that was cut short. Whether the tokens so far all have their rows."""
        self.stop, faults = self._own_end(), None
        if self._wants_rows():
            self._rows, _, faults = self._settle_rows()
        self._finishes = {}
        return not faults

    def _settle_rows(self) -> tuple[dict[str, Rows], Mapping[str, Any] | None, list[Fault]]:
        return settle_rows(self._sample, self._writer.completion_tokens, self._rows, self._finishes)

    def _wants_rows(self) -> bool:
        return self._sample.extras is not None and self._sample.extras.has_rows

    def _own_end(self) -> Finish | None:
        """How the output has ended, unless by an abort."""
        if (finish := self.stop or self._reported()) and finish.reason != "abort":
            return finish
        is_spent = self._decoder.count == self._sample.sampling.max_new_tokens
        return Finish("length") if is_spent and self._ids else None

    def finish(self, *, aborted: bool) -> None:
        sample, writer, reported = self._sample, self._writer, self._reported()
        finish = self._own_end() or reported or Finish("abort" if aborted else "length")
        if self._owes_prompt and finish.reason != "abort":
            raise WorkerError(502, "the worker did not return the prompt's logprobs")
        sent = len(self._ids) - self._resumed_at
        if reported and reported.completion_tokens not in (None, sent) and self.stop is None:
            counts = f"the worker counted {reported.completion_tokens} and sent {sent}"
            self.reply.mismatch(sample.id, "output_ids", counts)
        if sample.extras is not None and (writer.completion_tokens or finish.reason != "abort"):
            tensors, store_ref, faults = self._settle_rows()
            self._output.add_tensors(tensors, store_ref)
            for fault in faults:
                self.reply.mismatch(sample.id, *fault)
        writer.drop_unused_labels()
        rest = "".join([*self._texts, self._decoder.flush()])
        self._output.add([*self._pieces, *self._pieces_of(rest, finish)], [], None)
        writer.close(finish)
        if self._streams:
            self.reply.end_sample(writer.events())

    def _pieces_of(self, text: str, finish: Finish | None = None) -> Sequence[Piece]:
        if self._parser is not None:
            return self._parser.feed(text, finish)
        return (Content(text),) if text else ()

    def _refuse(self, output: str, token_id: int) -> None:
        """Nothing of this message is kept, so another worker can go on from the last one."""
        cause = f"the worker sent id {token_id}, outside the vocabulary of {self._vocab_size}"
        self.reply.mismatch(self._sample.id, output, cause)
        raise WorkerError(502, cause)

    def _generated(self) -> int:
        return self._writer.completion_tokens + (self.unread.count if self.unread else 0)

    def _usage(self) -> tuple[int, int, int, int]:
        writer = self._writer
        # The prompt of a resumed sample has been counted.
        if self._resumed_at or not (self._ids or self._finishes):
            return 0, 0, writer.completion_tokens, 1
        return writer.prompt_tokens, writer.cached_tokens, writer.completion_tokens, 1

    def _reported(self) -> Finish | None:
        return self._finishes.get(Role.REGULAR) or self._finishes.get(Role.DECODE)
