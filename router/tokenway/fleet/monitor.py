"""Watches one worker: brings it in when it answers, and takes it out when it stops."""

import asyncio
import logging
import re
from collections.abc import Awaitable
from contextlib import suppress
from time import perf_counter
from typing import Protocol

from tokenway.backends.connect import UNPAIRED_PROTOCOLS
from tokenway.config import RouterConfig
from tokenway.fleet.member import Member
from tokenway_pipeline.base.errors import OwnFaultError, WorkerError
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.model.files import ModelFileError

logger = logging.getLogger(__name__)

# Between the probes of a worker that is in doubt.
_SOON_SECONDS = 0.1
# Between those of a worker that gets no request until it has the new weights.
_BEHIND_SECONDS = 0.5
_PORT_IS_CLOSED = re.compile("Connection refused|Connect call failed")  # as gRPC and aiohttp say


class Describe(Protocol):
    def __call__(self, member: Member, *, anew: bool) -> Awaitable[None]: ...


class Monitor:
    def __init__(self, member: Member, describe: Describe, config: RouterConfig) -> None:
        self._member = member
        self._health = member.worker.health
        self._describe = describe
        self._config = config
        self._was_slow = self._was_own_fault = False
        self._unbroken = False  # whether it has surely been one process since it was described

    async def run(self) -> None:
        await self._until_alive(successes_needed=1)
        while True:
            await self._until_dead()
            await self._until_alive(self._config.health_success_threshold)

    async def _until_alive(self, successes_needed: int) -> None:
        pause, successes = 0.03, 0
        while True:
            problem = await self._probe()
            successes = 0 if problem else successes + 1
            if not problem and successes >= successes_needed:
                break
            if problem:
                self._note(problem, logging.INFO)
            await asyncio.sleep(pause if problem else _SOON_SECONDS)
            pause = min(pause * 1.5, self._config.worker_startup_check_interval)
        self._member.problem = None
        self._health.set_probe_verdict(True)
        logger.info(
            "%s is ready, as a %s worker", self._member.worker.url, self._member.worker.role
        )

    async def _until_dead(self) -> None:
        config, failures = self._config, 0
        while True:
            await self._wait_for_next_probe(failures)
            began = perf_counter()
            problem = await self._probe()
            if self._was_own_fault:
                continue
            # A worker that is sending tokens is alive, however slow its probe.
            is_busy = self._was_slow and self._health.heard > began
            failures = failures + 1 if problem and not is_busy else 0
            if problem and failures >= config.health_failure_threshold:
                if config.disable_health_check:
                    continue
                self._health.set_probe_verdict(False)
                self._note(problem, logging.WARNING)
                return

    async def _wait_for_next_probe(self, failures: int) -> None:
        """A failed request brings the next probe forward."""
        config = self._config
        interval = config.health_check_interval_secs
        if self._member.awaited_version is not None and not failures:
            interval = min(interval, _BEHIND_SECONDS)
        if failures and self._health.failures:
            interval = min(interval, _SOON_SECONDS * 2 ** min(failures - 1, 4))
        await asyncio.sleep(min(interval, _SOON_SECONDS))
        with suppress(TimeoutError):
            async with asyncio.timeout(max(0, interval - _SOON_SECONDS)):
                await self._health.suspected.wait()
        if self._health.suspected.is_set():
            self._health.suspected.clear()
            self._unbroken = False

    async def _probe(self) -> str | None:
        """What is wrong, if anything. Each probe also reads the weight version again."""
        config, member = self._config, self._member
        self._was_slow = self._was_own_fault = False
        try:
            if await member.connection.detect(config.health_check_timeout_secs):
                self._unbroken = False
            protocol, role = member.connection.protocol, member.worker.role
            if protocol in UNPAIRED_PROTOCOLS and role is not Role.REGULAR:
                raise WorkerError(501, f"its protocol, {protocol}, has no {role} workers")
            if not config.disable_health_check:
                await member.adapter.check_health(config.health_check_timeout_secs)
            await self._describe(member, anew=not self._unbroken)
        except OwnFaultError as error:
            self._was_own_fault, self._unbroken = True, False
            return error.message
        except WorkerError as error:
            problem = error.message
            self._was_slow = error.status == 504
            member.unreachable = "connect" in problem.lower() or error.status == 501
        except ModelFileError as error:
            problem = f"its tokenizer cannot be loaded; give --tokenizer-path: {error}"
        except Exception as error:  # Whatever a worker answers, the watch must go on.
            problem = f"its description cannot be used: {error!r}"
        else:
            self._unbroken, member.unreachable = True, False
            return None
        self._unbroken = False
        if not self._was_slow:
            self._health.doubted = perf_counter()
        return problem

    def _note(self, problem: str, level: int) -> None:
        member = self._member
        if problem == member.problem:
            return
        member.problem = problem
        if member.description is None and _PORT_IS_CLOSED.search(problem):
            # An engine that is started beside the router takes a while, and that is no fault.
            logger.info("waiting for %s to open its port", member.worker.url)
        else:
            level = logging.ERROR if problem.startswith("its ") else level
            logger.log(level, "%s is not routable: %s", member.worker.url, problem)
