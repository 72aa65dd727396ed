"""Takes one sample's engine output through the stop decoder and into its choice."""

from tokenway_pipeline.engine import EngineCall, Finish, Logprobs
from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.fleet import Worker
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.stop_decoder import StopDecoder


class Sink:
    __slots__ = (
        "_call",
        "_choice",
        "_decoder",
        "_paused",
        "_received",
        "_reply",
        "_sample",
        "_stream",
        "owed",
        "seconds",
        "stop",
    )

    def __init__(self, sample: Sample, reply: Reply) -> None:
        self._sample = sample
        self._reply = reply
        self._choice = reply.choice(sample)
        self._stream = reply.client.stream if reply.is_stream else None
        self._decoder = StopDecoder(sample)
        self._call: EngineCall | None = None
        self._paused = False
        self._received = 0
        # Whether the prompt's logprobs are still to come. Events wait, so that they open with them.
        self.owed = sample.logprobs is not None and sample.logprobs.prompt_start is not None
        # The sample's end, when the router has found one. Later tokens are dropped.
        self.stop: Finish | None = None
        self.seconds = 0.0  # spent here

    def attach(self, worker: Worker, call: EngineCall) -> None:
        """Name the leg that generates, which a slow client holds back."""
        self._choice.weight_version = worker.profile.weight_version
        self._call = call

    def prompt(self, cached_tokens: int, logprobs: Logprobs | None) -> None:
        self._choice.cached_tokens = max(self._choice.cached_tokens, cached_tokens)
        if logprobs is not None and self.owed:
            self._choice.prompt_logprobs = logprobs
            self.owed = False

    def tokens(self, ids: list[int], logprobs: Logprobs | None) -> None:
        if ids and not self._received:
            self._reply.note_first_token()
        self._received += len(ids)
        if self.stop is not None:
            return
        if self._sample.logprobs is not None and ids:
            self._check_logprobs(ids, logprobs)
        decoder, choice = self._decoder, self._choice
        text = decoder.feed(ids)
        if decoder.stop is not None:
            self.stop = decoder.stop
            kept = decoder.count - choice.completion_tokens
            ids, logprobs = ids[:kept], logprobs and logprobs.first(kept)
        choice.completion_tokens = decoder.count
        choice.add(text, ids, logprobs)
        if self._stream is not None and not self.owed:
            events = choice.events()
            if events and not self._stream(events) and not self._paused:
                self._pause()

    def finish(self, reported: Finish) -> None:
        finish = self.stop or reported
        if reported.completion_tokens not in (None, self._received) and self.stop is None:
            counts = f"the worker counted {reported.completion_tokens} and sent {self._received}"
            self._reply.mismatch(self._sample, "output_ids", counts)
        if self.owed and finish.reason != "abort":
            raise WorkerError(502, "the worker did not return the prompt's logprobs")
        self._choice.add(self._decoder.flush(), [], None)
        self._choice.close(finish)
        if self._stream is not None:
            self._stream(self._choice.events())

    def _check_logprobs(self, ids: list[int], logprobs: Logprobs | None) -> None:
        if logprobs is None or logprobs.ids != ids or len(logprobs.values) != len(ids):
            self._reply.mismatch(self._sample, "output_token_logprobs", "they do not match the ids")

    def _pause(self) -> None:
        if self._call is not None:
            self._paused = True
            self._call.pause()
            self._reply.client.when_drained(self._resume)

    def _resume(self) -> None:
        self._paused = False
        if self._call is not None:
            self._call.resume()
