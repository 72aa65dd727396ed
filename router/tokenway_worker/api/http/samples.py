"""Follows the generations of one HTTP request, and their text, step by step."""

import asyncio
import codecs
import time
from collections.abc import AsyncGenerator
from functools import cached_property
from typing import NamedTuple

from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.api.http.bodies import SampleSpec, SamplingParams
from tokenway_worker.core.generation import Generation
from tokenway_worker.core.outputs import Extras, Finish, Tokens


class TextStream:
    """Holds back part of a character, and whatever could be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, stops: list[str]) -> None:
        self._pieces = tokenizer.pieces
        self._skipped = {} if params.skip_special_tokens is False else tokenizer.special_tokens
        self._keep_stop = params.no_stop_trim
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, ids: list[int], finish: Finish | None) -> str:
        if finish and finish.matched_id is not None and not self._keep_stop:
            ids = ids[:-1]
        data = b"".join([self._pieces[token] for token in ids if token not in self._skipped])
        text = self._held + self._decoder.decode(data, final=finish is not None)
        if finish is None:
            end = min((_unfinished_at(stop, text) for stop in self._stops), default=len(text))
            self._held = text[end:]
            return text[:end]
        if finish.matched_text is None:
            return text
        before, stop, _ = text.partition(finish.matched_text)
        return before + stop if self._keep_stop else before


def _unfinished_at(stop: str, text: str) -> int:
    starts = range(max(len(text) - len(stop), 0), len(text))
    return next((at for at in starts if stop.startswith(text[at:])), len(text))


def token_text(tokenizer: Tokenizer | None, token: int) -> str:
    return tokenizer.piece(token).decode(errors="replace") if tokenizer else f"token_id:{token}"


class Step(NamedTuple):
    """What a sample adds to its reply. A whole reply has one step for each sample."""

    sample: "Sample"
    tokens: Tokens
    text: str
    is_first: bool
    finish: Finish | None


class Sample:
    def __init__(
        self, index: int, spec: SampleSpec, generation: Generation, tokenizer: Tokenizer | None
    ) -> None:
        self.index = index
        self.spec = spec
        self.generation = generation
        self.job = generation.job
        self.tokenizer = tokenizer
        self.start_time = time.monotonic()
        self.tokens_sent = 0
        self._steps_taken = 0
        stops = self.job.stopping.stop_strings
        self._text = TextStream(tokenizer, spec.params, stops) if tokenizer else None

    @cached_property
    def extras(self) -> Extras:
        return self.generation.collect_extras()

    async def steps(self) -> AsyncGenerator[Step]:
        generation = self.generation
        if self.spec.body.stream:
            async for chunk in generation.chunks():
                # The last tokens travel with the finish reason.
                if not generation.finish or self.tokens_sent + len(chunk.ids) < self._length():
                    yield self._step(chunk, None)
        finish = await generation.outcome()
        yield self._step(generation.output.between(self.tokens_sent, self._length()), finish)

    def _length(self) -> int:
        return len(self.generation.output.ids)

    def _step(self, tokens: Tokens, finish: Finish | None) -> Step:
        self.tokens_sent += len(tokens.ids)
        self._steps_taken += 1
        text = self._text.feed(tokens.ids, finish) if self._text else ""
        return Step(self, tokens, text, self._steps_taken == 1, finish)


class SampleFailure(NamedTuple):
    sample: Sample
    error: Exception


async def all_steps(samples: list[Sample]) -> AsyncGenerator[Step | SampleFailure]:
    """The steps of all the samples, as they come. A sample waits until its last one was used."""
    if len(samples) == 1:
        async for step in _steps_or_failure(samples[0]):
            yield step
        return
    arrivals: asyncio.Queue[tuple[Step | SampleFailure, asyncio.Event]] = asyncio.Queue()

    async def forward(sample: Sample) -> None:
        async for step in _steps_or_failure(sample):
            arrivals.put_nowait((step, used := asyncio.Event()))
            await used.wait()

    tasks = [asyncio.create_task(forward(sample)) for sample in samples]
    try:
        unfinished = len(samples)
        while unfinished:
            step, used = await arrivals.get()
            unfinished -= isinstance(step, SampleFailure) or step.finish is not None
            yield step
            used.set()
    finally:
        for task in tasks:
            task.cancel()


async def _steps_or_failure(sample: Sample) -> AsyncGenerator[Step | SampleFailure]:
    try:
        async for step in sample.steps():
            yield step
    except Exception as error:  # Whoever writes the reply decides how it ends.
        yield SampleFailure(sample, error)
