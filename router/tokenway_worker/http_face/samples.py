"""Follows the generations of one HTTP request, step by step."""

import asyncio
import time
from collections.abc import AsyncGenerator
from functools import cached_property
from typing import NamedTuple

from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.generation import Generation
from tokenway_worker.http_face.batches import Order
from tokenway_worker.http_face.text import TextStream
from tokenway_worker.outputs import Extras, Finish, Tokens


class Step(NamedTuple):
    """What a sample adds to its reply. A whole reply has one step for each sample."""

    sample: "Sample"
    tokens: Tokens
    text: str
    is_first: bool
    finish: Finish | None


class Sample:
    def __init__(
        self, index: int, order: Order, generation: Generation, tokenizer: Tokenizer | None
    ) -> None:
        self.index = index
        self.order = order
        self.generation = generation
        self.job = generation.job
        self.tokenizer = tokenizer
        self.start_time = time.monotonic()
        self.tokens_sent = 0
        self._steps_taken = 0
        stops = self.job.stopping.stop_strings
        self._text = TextStream(tokenizer, order.params, stops) if tokenizer else None

    @cached_property
    def extras(self) -> Extras:
        return self.generation.collect_extras()

    async def steps(self) -> AsyncGenerator[Step]:
        generation = self.generation
        if self.order.body.stream:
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
