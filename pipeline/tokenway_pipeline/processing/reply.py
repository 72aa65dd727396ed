"""The reply to one request: the output of all its jobs, on its way to the client."""

import logging
from functools import partial
from time import perf_counter
from typing import Any, Self

from tokenway_pipeline.errors import TokenwayError
from tokenway_pipeline.observing import Observer
from tokenway_pipeline.ports import Client
from tokenway_pipeline.preparation.prepared import (
    ChatForm,
    CompletionForm,
    EmbeddingForm,
    Form,
    GenerateForm,
    Prepared,
    Request,
    Sample,
)
from tokenway_pipeline.processing.chat import ChatChoice
from tokenway_pipeline.processing.choice import Choice, Shape
from tokenway_pipeline.processing.completion import CompletionChoice
from tokenway_pipeline.processing.embeddings import EmbeddingShape
from tokenway_pipeline.processing.generate import GenerateShape
from tokenway_pipeline.processing.openai import Envelope, OpenAIShape
from tokenway_pipeline.processing.parsed_chat import ParsedChatChoice
from tokenway_pipeline.selection.explaining import EXPLAIN_HEADER, explain
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.trace_context import read_trace_context

logger = logging.getLogger(__name__)


class Reply:
    """Leaving its `with` without an error completes it."""

    def __init__(
        self, prepared: Prepared, request: Request, client: Client, observer: Observer, strict: bool
    ) -> None:
        self.client = client
        self.observer = observer
        self.arrived = arrived = request.arrived
        self.trace = read_trace_context(request.headers)
        self._log_id = request.log_id
        self._explains = EXPLAIN_HEADER in request.headers
        self.is_stream = prepared.stream
        self.is_strict = strict
        self._shape = client.own_shape(prepared)
        if self._shape is None and prepared.form:
            self._shape = _shape(prepared.form, prepared.stream, arrived)
        self._has_first_token = False
        self._open_choices = len(prepared.jobs)
        self._last_events = b""
        self._mismatches: set[str] = set()
        if prepared.warnings:
            client.warn(prepared.warnings)
        if prepared.stream:
            client.expect_stream()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None or self._shape is None or not self._shape.choices:
            return
        if self.is_stream:
            self.client.end_stream(self._last_events + self._shape.closing_events())
        else:
            self.client.send(self._shape.body())

    def placed(self, placement: Placement) -> None:
        if self._explains:
            self.client.set_head(200, explain(placement))

    def new_choice(self, sample: Sample) -> Choice:
        """It takes the place of any that an earlier try of this sample had begun."""
        assert self._shape is not None
        choice: Choice = self._shape.make_choice(sample)
        self._shape.choices[sample.index] = choice
        return choice

    def end_choice(self, events: bytes) -> None:
        """The last choice's events go out in one write with the stream's own ending."""
        self._open_choices -= 1
        if self._open_choices:
            self.client.stream(events)
        else:
            self._last_events = events

    def leave_to_the_worker(self) -> None:
        if self._shape is not None:
            self._shape.choices.clear()

    def note_first_token(self) -> float:
        """Gives the time."""
        now = perf_counter()
        if not self._has_first_token:
            self._has_first_token = True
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


def _shape(form: Form, stream: bool, arrived: float) -> Shape[Any]:
    match form:
        case GenerateForm():
            return GenerateShape(form, arrived)
        case ChatForm():
            kind = "chat.completion.chunk" if stream else "chat.completion"
            choice = partial(ParsedChatChoice, parsing=form.parsing) if form.parsing else ChatChoice
            return OpenAIShape(Envelope(form.common, kind, arrived, stream=stream), choice)
        case CompletionForm():
            envelope = Envelope(form.common, "text_completion", arrived, stream=stream)
            return OpenAIShape(envelope, partial(CompletionChoice, echo=form.echo))
        case EmbeddingForm():
            return EmbeddingShape(form)
