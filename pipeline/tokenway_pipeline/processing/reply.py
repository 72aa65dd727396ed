"""The reply to one request: the choices of all its samples, on their way to the client."""

import logging
from time import perf_counter
from typing import Any

from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.ports import Client, Observer
from tokenway_pipeline.preparation.prepared import (
    ChatForm,
    CompletionForm,
    GenerateForm,
    Prepared,
    Sample,
)
from tokenway_pipeline.processing.chat import ChatChoice
from tokenway_pipeline.processing.choice import Choice, Shape, encode
from tokenway_pipeline.processing.completion import CompletionChoice
from tokenway_pipeline.processing.generate import GenerateShape
from tokenway_pipeline.processing.openai import Envelope, OpenAIShape

logger = logging.getLogger(__name__)


class Reply:
    def __init__(
        self, prepared: Prepared, arrived: float, client: Client, observer: Observer
    ) -> None:
        self.client = client
        self.is_stream = prepared.stream
        self._arrived = arrived
        self._observer = observer
        self._shape = _shape(prepared, arrived)
        self._has_first_token = False
        if prepared.warnings:
            client.warn(prepared.warnings)

    def choice(self, sample: Sample) -> Choice:
        choice: Choice = self._shape.choices[sample.index]
        return choice

    def note_first_token(self) -> None:
        if not self._has_first_token:
            self._has_first_token = True
            self._observer.first_token(perf_counter() - self._arrived)

    def mismatch(self, sample: Sample, output: str, cause: str) -> None:
        logger.warning("request %r: mismatch in %s: %s", sample.id, output, cause)
        self._observer.mismatch(output)
        raise WorkerError(502, f"{output} from the worker: {cause}")

    def complete(self) -> None:
        if self.is_stream:
            self.client.stream(self._shape.closing_events())
        else:
            self.client.send(encode(self._shape.whole()))

    def count_tokens(self) -> None:
        """Also for a reply that broke off: its tokens were generated all the same."""
        started = [c for c in self._shape.choices if c.completion_tokens or c.finish]
        self._observer.tokens(
            prompt=sum(len(choice.sample.prompt_ids) for choice in started),
            cached=sum(choice.cached_tokens for choice in started),
            completion=sum(choice.completion_tokens for choice in started),
        )


def _shape(prepared: Prepared, arrived: float) -> Shape[Any]:
    samples, stream = prepared.samples, prepared.stream
    match prepared.form:
        case GenerateForm() as form:
            return GenerateShape(samples, form, arrived)
        case ChatForm() as form:
            kind = "chat.completion.chunk" if stream else "chat.completion"
            envelope = Envelope(form, kind, stream=stream)
            return OpenAIShape(envelope, [ChatChoice(sample, envelope) for sample in samples])
        case CompletionForm() as form:
            envelope = Envelope(form, "text_completion", stream=stream)
            choices = [CompletionChoice(sample, envelope, echo=form.echo) for sample in samples]
            return OpenAIShape(envelope, choices)
