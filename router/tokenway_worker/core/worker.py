"""Takes each request through an engine, alone or as one leg of a pair."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from msgspec import structs

from tokenway_worker.core.checks import check_job
from tokenway_worker.core.engine import Engine, SteppedSequence, WholeSequence
from tokenway_worker.core.generation import Generation
from tokenway_worker.core.handoff import Handoff, Rooms, fetch_handoff
from tokenway_worker.core.job import Bootstrap, Job
from tokenway_worker.core.outputs import Prefilled, Row
from tokenway_worker.errors import RefusalError
from tokenway_worker.settings import WorkerSettings


class Running(NamedTuple):
    sequence: SteppedSequence | WholeSequence
    task: asyncio.Task[None]


@dataclass(slots=True)
class Totals:
    """A rank's tokens since the start."""

    prompt: int = 0
    cached: int = 0
    ended_output: int = 0


class Worker:
    def __init__(self, engine: Engine, settings: WorkerSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.rooms = Rooms(settings.disaggregation_timeout)
        self.running: dict[Generation, Running] = {}
        self.totals = [Totals() for _ in range(engine.dp_size)]
        self.health = Health()
        self.start_time = time.time()

    @property
    def tokens_generated(self) -> int:
        ended = sum(totals.ended_output for totals in self.totals)
        return ended + sum(len(g.output.ids) for g in self.running)

    @contextmanager
    def generate(self, job: Job) -> Iterator[Generation]:
        """Starts the job. Leaving the block drops whatever remains of it."""
        check_job(job, self.engine, self.settings.disaggregation_mode)
        generation = Generation(job, self.engine.card, self.settings)
        sequence = self.engine.admit(generation)
        generation.collect_extras = sequence.extras
        task = asyncio.create_task(self._drive(generation, sequence))
        self.running[generation] = Running(sequence, task)
        # Unlike a `finally` in the task, this also runs if it is cancelled before it starts.
        task.add_done_callback(partial(self._retire, generation))
        try:
            yield generation
        finally:
            task.cancel()

    def abort(self, id_prefix: str) -> None:
        for generation, (sequence, task) in self.running.items():
            if not generation.job.id.startswith(id_prefix):
                continue
            if isinstance(sequence, WholeSequence) and generation.prefilled:
                sequence.abort()
                generation.hurry()  # A paused engine answers only when it goes on.
            elif task.cancel():
                generation.abort()

    def set_weight_version(self, version: str) -> None:
        """Requests that are running end on the version that they began with."""
        self.settings = replace(self.settings, weight_version=version)

    async def flush_cache(self, patience: float | None) -> bool:
        """Flushes if the worker is idle, or becomes so within `patience` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while self.running:
                    await asyncio.wait([task for _, task in self.running.values()])
        return not self.running and await self.engine.flush_cache()

    async def _drive(
        self, generation: Generation, sequence: SteppedSequence | WholeSequence
    ) -> None:
        if isinstance(sequence, WholeSequence):
            await sequence.run(partial(self._count_prompt, generation))
            return
        job = generation.job
        if job.bootstrap and generation.role == "decode":
            prefilled = await self._take_over(job, job.bootstrap, sequence)
        else:
            prefilled = await sequence.prefill()
        self._count_prompt(generation, prefilled)
        generation.begin(prefilled)
        await sequence.decode()
        if job.bootstrap and generation.role == "prefill":
            # SGLang does not hand the selected logprobs over, and leaves their row empty.
            blank = [Row([], []) for _ in prefilled.first_token.selected]
            first_token = structs.replace(prefilled.first_token, selected=blank)
            for_decode = Prefilled(first_token, prefilled.cached_tokens)
            handoff = Handoff(job.prompt, for_decode, sequence.export_state())
            await self.rooms.offer(job.bootstrap.room, handoff)

    def _count_prompt(self, generation: Generation, prefilled: Prefilled) -> None:
        self.totals[generation.rank].prompt += len(generation.job.prompt)
        self.totals[generation.rank].cached += prefilled.cached_tokens

    async def _take_over(
        self, job: Job, bootstrap: Bootstrap, sequence: SteppedSequence
    ) -> Prefilled:
        handoff = await fetch_handoff(bootstrap, self.settings.disaggregation_timeout)
        if handoff.prompt != job.prompt:
            raise RefusalError("bootstrap_room", f"{bootstrap.room} holds another prompt")
        try:
            sequence.import_state(handoff.state)
        except ValueError as error:
            raise RefusalError("bootstrap_host", "its worker runs another model") from error
        return handoff.prefilled

    def _retire(self, generation: Generation, task: asyncio.Task[None]) -> None:
        self.totals[generation.rank].ended_output += len(generation.output.ids)
        generation.close(None if task.cancelled() else task.exception())
        self.running.pop(generation).sequence.release()


HealthMode = Literal["healthy", "unhealthy", "slow"]


class Health:
    """What a worker answers to health checks. Tests change it; requests are served regardless."""

    def __init__(self) -> None:
        self.mode: HealthMode = "healthy"
        self._changed = asyncio.Event()

    def set(self, mode: HealthMode) -> None:
        self.mode = mode
        self._changed.set()

    async def check(self) -> bool:
        """A slow worker answers when its mode changes, as one that has loaded its weights does."""
        while self.mode == "slow":
            self._changed.clear()
            await self._changed.wait()
        return self.mode == "healthy"
