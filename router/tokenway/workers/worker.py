"""Takes each request through an engine, alone or as one leg of a pair."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tokenway.workers.checks import check_job
from tokenway.workers.engine import Engine, Sequence
from tokenway.workers.errors import RefusalError
from tokenway.workers.generation import Generation
from tokenway.workers.handoff import Handoff, Rooms, fetch_handoff
from tokenway.workers.job import Bootstrap, Job
from tokenway.workers.outputs import Prefilled
from tokenway.workers.settings import WorkerSettings


class Running(NamedTuple):
    sequence: Sequence
    task: asyncio.Task[None]


class Worker:
    def __init__(self, engine: Engine, settings: WorkerSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.rooms = Rooms(settings.disaggregation_timeout)
        self.running: dict[Generation, Running] = {}
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._tokens_of_ended_requests = 0

    @property
    def tokens_generated(self) -> int:
        return self._tokens_of_ended_requests + sum(len(g.output.ids) for g in self.running)

    @contextmanager
    def generate(self, job: Job) -> Iterator[Generation]:
        """Starts the job. Leaving the block drops whatever remains of it."""
        check_job(job, self.engine.card, self.settings.disaggregation_mode)
        generation = Generation(job, self.engine.card, self.settings)
        sequence = self.engine.admit(generation)
        task = asyncio.create_task(self._drive(generation, sequence))
        self.running[generation] = Running(sequence, task)
        # Unlike a `finally` in the task, this also runs if it is cancelled before it starts.
        task.add_done_callback(partial(self._retire, generation))
        try:
            yield generation
        finally:
            task.cancel()

    def abort(self, id_prefix: str) -> None:
        for generation, (_, task) in self.running.items():
            if generation.job.id.startswith(id_prefix) and task.cancel():
                generation.abort()

    async def flush_cache(self, patience: float) -> bool:
        """Flushes if the worker is idle, or becomes so within `patience` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while self.running:
                    await asyncio.wait([task for _, task in self.running.values()])
        if self.running:
            return False
        self.engine.flush_cache()
        return True

    async def _drive(self, generation: Generation, sequence: Sequence) -> None:
        job = generation.job
        if job.bootstrap and generation.role == "decode":
            prefilled = await self._take_over(job, job.bootstrap, sequence)
        else:
            prefilled = await sequence.prefill()
        self.prompt_tokens += len(job.prompt)
        self.cached_tokens += prefilled.cached_tokens
        generation.begin(prefilled)
        await sequence.decode()
        if job.bootstrap and generation.role == "prefill":
            for_decode = Prefilled(prefilled.first_token, prefilled.cached_tokens)
            handoff = Handoff(job.prompt, for_decode, sequence.export_state())
            await self.rooms.offer(job.bootstrap.room, handoff)

    async def _take_over(self, job: Job, bootstrap: Bootstrap, sequence: Sequence) -> Prefilled:
        handoff = await fetch_handoff(bootstrap, self.settings.disaggregation_timeout)
        if handoff.prompt != job.prompt:
            raise RefusalError("bootstrap_room", f"{bootstrap.room} holds another prompt")
        try:
            sequence.import_state(handoff.state)
        except ValueError as error:
            raise RefusalError("bootstrap_host", "its worker runs another model") from error
        return handoff.prefilled

    def _retire(self, generation: Generation, task: asyncio.Task[None]) -> None:
        self._tokens_of_ended_requests += len(generation.output.ids)
        generation.close(None if task.cancelled() else task.exception())
        self.running.pop(generation).sequence.release()
