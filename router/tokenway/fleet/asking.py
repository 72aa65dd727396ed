"""Makes one call to many workers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from tokenway.fleet.member import Member
from tokenway_pipeline.errors import WorkerError

T = TypeVar("T")
Failures = list[dict[str, str]]


async def ask_all(
    members: Iterable[Member], ask: Callable[[Member], Awaitable[T]], *, only_alive: bool = False
) -> tuple[dict[Member, T], Failures]:
    answers: dict[Member, T] = {}
    failures = []

    async def ask_one(member: Member) -> None:
        try:
            answers[member] = await ask(member)
        except WorkerError as error:
            failures.append({"worker": member.worker.url, "error": error.message})

    asked = [m for m in members if m.worker.health.answers_probes or not only_alive]
    await asyncio.gather(*map(ask_one, asked))
    return answers, failures
