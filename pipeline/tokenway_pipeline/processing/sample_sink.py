"""Takes one sample's engine output through the stop decoder and the parser, to its writer."""

from array import array
from collections.abc import Sequence

from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.building import Call
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.model.formats import Content
from tokenway_pipeline.model.formats.parsed_output import Piece
from tokenway_pipeline.ports.engine import EngineCall, EngineRequest, Finish, Logprobs, Sampling
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.checks import check_tokens, settle_rows, stray_id
from tokenway_pipeline.processing.parsing import SampleParser
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.sink import Sink
from tokenway_pipeline.processing.stop_decoder import StopDecoder


class SampleSink(Sink):
    __slots__ = (
        "_checks",
        "_decoder",
        "_finishes",
        "_ids",
        "_owes_prompt",
        "_parser",
        "_resumed_at",
        "_sample",
        "_sampling",
        "_streams",
        "_texts",
        "_vocab_size",
        "_writer",
        "stop",
    )

    def __init__(self, sample: Sample, reply: Reply) -> None:
        super().__init__(reply)
        self._sample = sample
        self._sampling = sample.sampling  # with the defaults of the worker that began the output
        self._writer = reply.sample_writer(sample)
        self._streams = reply.is_stream
        self._vocab_size = max(sample.model.vocab_size, sample.model.tokenizer.size)
        self._decoder = StopDecoder(sample)
        self._parser = SampleParser(sample, sample.parsing) if sample.parsing else None
        self._writer.parser = self._parser
        self._texts: list[str] = []  # of a whole reply, which is parsed in one go
        self._checks = sample.logprobs is not None or sample.extras is not None
        self._ids = self._writer.arrived_ids
        self._resumed_at = 0
        self._finishes: dict[Role, Finish] = {}
        # Events wait while the prompt's logprobs are to come, so that the stream opens with them.
        self._owes_prompt = sample.logprobs is not None and sample.logprobs.prompt_start is not None
        # The sample's end, when the router has found one. Later tokens are dropped.
        self.stop: Finish | None = None

    def begin(self, call: Call, source: EngineCall) -> None:
        super().begin(call, source)
        self._finishes = {}
        self._resumed_at = len(self._ids)
        if self._ids:
            self._writer.resumed += 1
        else:
            leg = call.legs[-1]
            assert isinstance(leg.request, EngineRequest)
            self._sampling = self._writer.sampling = leg.request.sampling
            self._writer.weight_version = leg.worker.profile.weight_version

    def prompt(self, cached_tokens: int, logprobs: Logprobs | None) -> None:
        if not self._resumed_at:
            self._writer.cached_tokens = max(self._writer.cached_tokens, cached_tokens)
        if logprobs is not None and self._owes_prompt:
            self._writer.prompt_logprobs = logprobs
            self._owes_prompt = False

    def prompt_length(self, tokens: int) -> None:
        """The worker's count, which alone includes the tokens of the images."""
        if not self._resumed_at:
            self._writer.prompt_tokens = tokens
        elif tokens != (expected := self._writer.prompt_tokens + self._resumed_at):
            cause = f"the worker that took over read {tokens} tokens in place of {expected}"
            raise WorkerError(502, cause)

    def made_by(self, weight_version: str) -> None:
        """The worker's own word outranks what it said when the router last asked."""
        if self._resumed_at == len(self._ids) > 0 and weight_version != self._writer.weight_version:
            raise WorkerError(502, f"the worker that took over has weights {weight_version!r}")
        self._writer.weight_version = weight_version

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
            writer.add((), ids, logprobs)
            return
        pieces = self._pieces_of(text)
        if self._owes_prompt:
            writer.add(pieces, ids, logprobs)
        elif events := writer.add_as_events(pieces, ids, logprobs):
            self.has_shown = True
            if not self._write(events):
                self._hold_back()

    def new_ids(self) -> Sequence[int]:
        return self._ids[self._resumed_at :]

    def leg_finished(self, role: Role, finish: Finish) -> None:
        self._finishes[role] = finish

    def waits_for(self, role: Role) -> bool:
        extras = self._sample.extras
        wants_rows = extras is not None and extras.has_rows
        return role not in self._finishes and (
            wants_rows or (self._owes_prompt and role is not Role.DECODE)
        )

    def has_everything(self) -> bool:
        extras = self._sample.extras
        if self._owes_prompt or (extras is not None and extras.has_rows):
            return False
        spent = self._decoder.count == self._sample.sampling.max_new_tokens
        return self.stop is not None or self._reported() is not None or (spent and bool(self._ids))

    def remainder(self) -> Sample | None:
        sample, sampling, done = self._sample, self._sampling, len(self._ids)
        if not done or self.stop or self._owes_prompt or not _can_be_continued(sample, sampling):
            return None
        most = sampling.max_new_tokens
        return replace(
            sample,
            prompt_ids=array("I", sample.prompt_ids) + self._ids,
            sampling=replace(
                sampling,
                max_new_tokens=None if most is None else most - done,
                min_new_tokens=max(0, sampling.min_new_tokens - done),
                kind=None,  # One output is sampled in one way, whichever worker ends it.
            ),
            logprobs=sample.logprobs and replace(sample.logprobs, prompt_start=None),
            relay=None,
            weight_version=self._writer.weight_version,
        )

    def finish(self, *, aborted: bool) -> None:
        sample, writer, reported = self._sample, self._writer, self._reported()
        finish = self.stop or reported or Finish("abort" if aborted else "length")
        if self._owes_prompt and finish.reason != "abort":
            raise WorkerError(502, "the worker did not return the prompt's logprobs")
        sent = len(self._ids) - self._resumed_at
        if reported and reported.completion_tokens not in (None, sent) and self.stop is None:
            counts = f"the worker counted {reported.completion_tokens} and sent {sent}"
            self.reply.mismatch(sample.id, "output_ids", counts)
        if sample.extras is not None and (writer.completion_tokens or finish.reason != "abort"):
            legs = [self._finishes[role] for role in Role if role in self._finishes]
            tensors, store_ref, faults = settle_rows(sample, writer.completion_tokens, legs)
            writer.add_tensors(tensors, store_ref)
            for fault in faults:
                self.reply.mismatch(sample.id, *fault)
        rest = "".join([*self._texts, self._decoder.flush()])
        writer.add(self._pieces_of(rest, finish), [], None)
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
        return self._writer.completion_tokens

    def _usage(self) -> tuple[int, int, int, int]:
        writer = self._writer
        # The prompt of a resumed sample has been counted.
        if self._resumed_at or not (self._ids or self._finishes):
            return 0, 0, writer.completion_tokens, 1
        return writer.prompt_tokens, writer.cached_tokens, writer.completion_tokens, 1

    def _reported(self) -> Finish | None:
        return self._finishes.get(Role.REGULAR) or self._finishes.get(Role.DECODE)


def _can_be_continued(sample: Sample, sampling: Sampling) -> bool:
    """Whether the next token depends on nothing but the tokens so far, and nothing else is lost."""
    counts_output = (
        sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
    )
    return not (counts_output or sampling.constraint or sampling.seed is not None or sample.extras)
