"""The reply to one request: the output of all its jobs, on its way to the client."""

import logging
from time import perf_counter
from typing import Self

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.lazy_bytes import LazyBytes, ReplyBytes
from tokenway_pipeline.base.trace_context import read_trace_context
from tokenway_pipeline.ports.client import Client
from tokenway_pipeline.ports.observer import Observer
from tokenway_pipeline.preparation.prepared import Prepared, Request, Sample
from tokenway_pipeline.processing.writers import OutputListener, SampleWriter
from tokenway_pipeline.selection.placement import EXPLAIN_HEADER, Placement, explain

logger = logging.getLogger(__name__)


class Reply:
    """Leaving its `with` without an error completes it."""

    def __init__(
        self, prepared: Prepared, request: Request, client: Client, observer: Observer, strict: bool
    ) -> None:
        self.client = client
        self.observer = observer
        self.usage = request.usage
        self.arrived = request.arrived
        self.trace = read_trace_context(request.headers)
        self._log_id = request.log_id
        self._body = request.body
        self._explains = EXPLAIN_HEADER in request.headers
        self.is_stream = prepared.stream
        self.is_strict = strict
        self._writer = prepared.writer
        self._answer = prepared.answer
        self._is_left_to_the_worker = False
        self._open_samples = len(prepared.jobs)
        self._last_events: ReplyBytes = b""
        self._mismatches: set[str] = set()
        client.begin(prepared.id, prepared.warnings, is_stream=prepared.stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, *_: object) -> None:
        if isinstance(error, TokenwayError) and self._writer and not self._is_left_to_the_worker:
            self.client.fail_stream(self._writer.failure_events(error))
        if error_type is None and self._answer is not None:
            self.client.send(self._answer)
        if error_type is not None or self._writer is None or not self._writer.samples:
            return
        if self.is_stream:
            self.client.end_stream(self._last_events + self._writer.closing_events())
        else:
            body = self._writer.body()
            self.client.send(body.pieces() if isinstance(body, LazyBytes) else body)

    @property
    def fingerprint(self) -> int:
        """The same for a request that its client sends again. Of a long one, the ends will do."""
        return hash((len(self._body), self._body[:65536], self._body[-65536:]))

    def placed(self, placement: Placement) -> None:
        if self._explains:
            self.client.set_head(200, explain(placement))

    def sample_writer(self, sample: Sample) -> SampleWriter:
        """It takes the place of any that an earlier try of this sample had begun."""
        assert self._writer is not None
        self._is_left_to_the_worker = False
        writer: SampleWriter = self._writer.sample_writer(sample)
        self._writer.samples[sample.index] = writer
        return writer

    def output_for(self, writer: SampleWriter) -> OutputListener:
        assert self._writer is not None
        return self._writer.output_for(writer)

    def end_sample(self, events: ReplyBytes) -> None:
        """The last sample's events go out in one write with the stream's own ending."""
        self._open_samples -= 1
        if self._open_samples:
            self.client.stream(events)
        else:
            self._last_events = events

    def leave_to_the_worker(self) -> None:
        self._is_left_to_the_worker = True
        if self._writer is not None:
            self._writer.samples.clear()

    def note_first_token(self) -> float:
        """Gives the time."""
        now = perf_counter()
        if self.usage.first_token_seconds is None:
            self.usage.first_token_seconds = now - self.arrived
            self.observer.first_token(now - self.arrived)
        return now

    def log_fields(self) -> dict[str, str]:
        """Not from a context variable: a connection's callbacks run in its first request's."""
        return {"request_id": self._log_id}

    def mismatch(self, request_id: str, output: str, cause: str) -> None:
        if output not in self._mismatches:
            self._mismatches.add(output)
            message = "request %r: mismatch in %s: %s"
            logger.warning(message, request_id, output, cause, extra=self.log_fields())
            self.observer.mismatch(output)
        if self.is_strict:
            raise TokenwayError(502, f"{output}: {cause}", param=output, code="output_mismatch")
