"""Puts one router through a plan: first without faults, to learn its replies, then with them."""

import asyncio
import json
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import aiohttp

from lib.benchmark.load import share_out, together
from lib.harness.servers import MODEL_NAME, Router, Server, start_router
from lib.stress.chaos.client import Transcript, ask, first_difference, hang_up
from lib.stress.chaos.fleet import SILENCE_LIMIT_SECONDS, Fleet, start_fleet
from lib.stress.chaos.outcome import BadReply, Outcome
from lib.stress.chaos.plan import Case, Plan, Step, Strike
from lib.stress.chaos.stuck import CLIENT_FLAGS, StuckClients
from lib.stress.router_client import (
    idle_resources,
    list_workers,
    open_session,
    read_metric,
    settled_resources,
)

_CLIENTS = 64
_RECOVERY_SECONDS = 15
_SENDS_OF_A_FAILED_REQUEST = 3  # as OpenAI's SDK does
_SHARED_FLAGS = (
    *("--policy", "round_robin", "--retry-max-retries", "5", "--retry-initial-backoff-ms", "50"),
    *("--health-check-interval-secs", "1", "--health-check-timeout-secs", "1"),
    *("--health-failure-threshold", "2", "--health-success-threshold", "1"),
    *("--cb-failure-threshold", "5", "--cb-success-threshold", "1"),
    *("--cb-timeout-duration-secs", "1", "--worker-startup-check-interval", "1"),
)
# SMG has no such limits. Its requests wait for a frozen worker, and are not lost by waiting.
_TOKENWAY_FLAGS = (
    *("--first-token-timeout-secs", str(SILENCE_LIMIT_SECONDS)),
    *("--inter-token-timeout-secs", str(SILENCE_LIMIT_SECONDS)),
    *CLIENT_FLAGS,
)
_TRIAL = Case(
    "/v1/completions", {"model": MODEL_NAME, "stream": False, "prompt": "a", "max_tokens": 1}
)


async def run_plan(
    router: Router, layout: str, plan: Plan, model: Path, *, over_http: bool = False
) -> Outcome:
    async with start_fleet(plan.roles, model, over_http=over_http) as fleet:
        own_flags = _TOKENWAY_FLAGS if router.name == "Tokenway" else ()
        flags = [*fleet.router_flags(), *_SHARED_FLAGS, *own_flags]
        flags += ["--tokenize-in-router"] if over_http else []
        async with start_router(router, model, flags) as server:
            return await _ChaosRun(plan, fleet, server, Outcome(router.name, layout)).run()


class _ChaosRun:
    def __init__(self, plan: Plan, fleet: Fleet, router: Server, outcome: Outcome) -> None:
        self._plan = plan
        self._fleet = fleet
        self._router = router
        self._outcome = outcome
        self._references: dict[int, Transcript | str] = {}
        self._strikes: asyncio.Queue[Strike] = asyncio.Queue()

    async def run(self) -> Outcome:
        router, outcome = self._router, self._outcome
        async with open_session(router.url) as http:
            await self._await_recovery(http)
            await share_out(range(len(self._plan.cases)), _CLIENTS, partial(self._learn, http))
        outcome.before = await idle_resources(router, self._fleet.servers)
        stuck = StuckClients(router.url)
        async with open_session(router.url) as http:
            for wave in self._plan.waves:
                hanging = self._plan.half_dead if wave is self._plan.waves[-1] else ()
                await self._replace(hanging, hangs=True)
                if outcome.router == "Tokenway":  # SMG has no flag that limits a reader.
                    stuck.add_one_of_each()
                faults = [self._strike_when_due() for step in wave if step.strike]
                await together(share_out(wave, _CLIENTS, partial(self._take, http)), *faults)
                await self._replace(hanging, hangs=False)
                await self._await_recovery(http)
        outcome.stuck, outcome.stuck_kept = len(stuck.sockets), await stuck.count_kept()
        outcome.after = await settled_resources(router, self._fleet.servers, outcome.before)
        outcome.resumed = await read_metric(router, "tokenway_retries_total", kind="resume")
        outcome.restarted = await read_metric(router, "tokenway_retries_total", kind="restart")
        outcome.log_tail = router.process.log_tail()
        return outcome

    async def _learn(self, http: aiohttp.ClientSession, number: int) -> None:
        """Asks twice: a reply that varies without faults cannot be held against a fault."""
        first, second = [await ask(http, self._plan.cases[number]) for _ in range(2)]
        if isinstance(first, str) or isinstance(second, str):
            self._references[number] = first if isinstance(first, str) else second
        else:
            self._references[number] = first_difference(second, first) or first

    async def _take(self, http: aiohttp.ClientSession, step: Step) -> None:
        case, reference = self._plan.cases[step.case], self._references[step.case]
        outcome = self._outcome
        if step.strike:
            self._strikes.put_nowait(step.strike)
        if step.poison:
            await self._send_poison(http, step.poison)
        if isinstance(reference, str):
            outcome.left_out.append(_bad_reply(case, reference))
        elif step.hang_up_after is not None:
            await hang_up(http, case, step.hang_up_after)
            outcome.hung_up += 1
        elif isinstance(reply := await ask(http, case), str):
            outcome.failed.append(_bad_reply(case, reply))
        elif difference := first_difference(reply, reference):
            outcome.different.append(_bad_reply(case, difference))
        else:
            outcome.identical += 1

    async def _send_poison(self, http: aiohttp.ClientSession, poison: Case) -> None:
        for _ in range(_SENDS_OF_A_FAILED_REQUEST):
            reply = await ask(http, poison)
        self._outcome.poisons += isinstance(reply, str)
        async with http.get("/readiness") as response:
            self._outcome.unready += response.status != 200

    async def _replace(self, workers: Sequence[int], *, hangs: bool) -> None:
        if not workers:
            return
        await together(*(self._fleet.members[number].replace(hangs=hangs) for number in workers))
        if hangs:
            self._outcome.faults["hang"] += len(workers)
            for _ in range(_RECOVERY_SECONDS * 10):
                if all(worker["is_healthy"] for worker in await list_workers(self._router)):
                    return
                await asyncio.sleep(0.1)
            self._outcome.slow_recoveries += 1

    async def _strike_when_due(self) -> None:
        strike = await self._strikes.get()
        self._outcome.faults[strike.fault] += 1
        await self._fleet.members[strike.worker].suffer(strike.fault)

    async def _await_recovery(self, http: aiohttp.ClientSession) -> None:
        """A circuit breaker closes only on a good request, so this sends some, uncounted."""
        deadline, size = time.monotonic() + _RECOVERY_SECONDS, len(self._fleet.members)
        while time.monotonic() < deadline:
            healthy = sum(worker["is_healthy"] for worker in await list_workers(self._router))
            replies = [await ask(http, _TRIAL) for _ in range(size)]
            if healthy == size and not any(isinstance(reply, str) for reply in replies):
                return
            await asyncio.sleep(0.1)
        self._outcome.slow_recoveries += 1


def _bad_reply(case: Case, what: str) -> BadReply:
    return BadReply(f"{case.path} {json.dumps(case.body)}", what)
