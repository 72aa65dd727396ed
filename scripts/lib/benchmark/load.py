"""The load generator: fixed lists of requests, sent by clients or on a schedule."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

from lib.benchmark.exchange import Ask, Recording, Reply, Target, check_complete
from lib.benchmark.traffic import Flow, Script
from lib.harness.processes import BenchmarkError

T = TypeVar("T")

_DEADLINE_SECONDS = 120


async def share_out(work: Iterable[T], clients: int, do: Callable[[T], Awaitable[None]]) -> None:
    """Each client takes the next piece when it is free. The first failure stops them all."""
    remaining = iter(work)

    async def be_a_client() -> None:
        for piece in remaining:
            await do(piece)

    await together(*(be_a_client() for _ in range(clients)))


async def together(*jobs: Coroutine[Any, Any, None]) -> None:
    """The first failure cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@dataclass(slots=True)
class _Errand:
    ask: Ask
    request: bytes
    recording: Recording | None = None


class Load:
    """Encodes before `run` and decodes after it, so that `run` only moves bytes."""

    def __init__(self, target: Target, script: Script) -> None:
        self._target = target
        self._flows = [
            (flow, [[_Errand(ask, target.encode(ask)) for ask in asks] for asks in sessions])
            for flow, sessions in script
        ]
        self._errands = [
            errand for _, sessions in self._flows for session in sessions for errand in session
        ]

    async def run(self) -> None:
        # A collection in this process would show as the router's latency.
        gc.disable()
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                await together(*(client for each in self._flows for client in self._clients(*each)))
        except TimeoutError:
            done = sum(errand.recording is not None for errand in self._errands)
            share = f"{done} of {len(self._errands)} replies"
            raise BenchmarkError(f"only {share} came in {_DEADLINE_SECONDS} s") from None
        finally:
            gc.enable()

    def replies(self) -> list[Reply]:
        """In the order of the script. Raises if one is incomplete."""
        replies = []
        for errand in self._errands:
            assert errand.recording is not None
            replies.append(self._target.decode(errand.ask, errand.recording))
            check_complete(errand.ask, replies[-1].content)
        return replies

    def reply_sizes(self) -> list[int]:
        recordings = (errand.recording for errand in self._errands if errand.recording)
        return [sum(len(piece) for _, piece in recording.pieces) for recording in recordings]

    def _clients(
        self, flow: Flow, sessions: list[list[_Errand]]
    ) -> Iterable[Coroutine[Any, Any, None]]:
        remaining = iter(sessions)

        async def be_a_client(number: int, first: list[_Errand]) -> None:
            await asyncio.sleep((number + 1) * flow.spacing)
            for session in chain([first], remaining):
                for errand in session:
                    errand.recording = await self._target.send(errand.ask, errand.request)

        return [be_a_client(*each) for each in enumerate(islice(remaining, flow.clients))]
