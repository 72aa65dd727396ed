"""Watches one worker: brings it in when it answers, and takes it out when it stops."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from tokenway.fleet.member import Member
from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.model_files import ModelFileError

logger = logging.getLogger(__name__)

_CHECK_INTERVAL_SECONDS = 5.0
_CHECK_TIMEOUT_SECONDS = 30.0
_FAILURES_TO_EJECT = 3


async def monitor(member: Member, admit: Callable[[Member], Awaitable[None]]) -> None:
    while True:
        await _until_admitted(member, admit)
        await _until_unhealthy(member)


async def _until_admitted(member: Member, admit: Callable[[Member], Awaitable[None]]) -> None:
    pause = 0.05
    while True:
        try:
            await admit(member)
            await member.adapter.check_health(_CHECK_TIMEOUT_SECONDS)
        except WorkerError as error:
            _note_problem(member, error.message, logging.INFO)
        except ModelFileError as error:
            _note_problem(member, f"no tokenizer (set --tokenizer-path): {error}", logging.ERROR)
        else:
            member.worker.healthy, member.problem = True, None
            logger.info("%s is ready, as a %s worker", member.worker.url, member.worker.role)
            return
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 1.0)


async def _until_unhealthy(member: Member) -> None:
    failures = 0
    while member.worker.healthy:
        await asyncio.sleep(1.0 if failures else _CHECK_INTERVAL_SECONDS)
        try:
            await member.adapter.check_health(_CHECK_TIMEOUT_SECONDS)
            failures = 0
        except WorkerError as error:
            failures += 1
            if failures == _FAILURES_TO_EJECT:
                member.worker.healthy = False
                _note_problem(member, error.message, logging.WARNING)


def _note_problem(member: Member, problem: str, level: int) -> None:
    if problem != member.problem:
        logger.log(level, "%s is not routable: %s", member.worker.url, problem)
    member.problem = problem
