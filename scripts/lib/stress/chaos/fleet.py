"""Simulators that can be killed, frozen and restarted at the addresses that the router knows."""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lib.benchmark.load import together
from lib.harness.processes import free_port
from lib.harness.servers import HTTP_WORKER, Server, start_simulator

Role = Literal["null", "prefill", "decode"]
Fault = Literal["kill", "freeze", "freeze, then kill"]

LAYOUTS: dict[str, tuple[Role, ...]] = {
    "single": ("null", "null", "null"),
    "pairs": ("prefill", "prefill", "decode", "decode"),
}
SILENCE_LIMIT_SECONDS = 2
_FREEZE_SECONDS = SILENCE_LIMIT_SECONDS + 1
_SIMULATOR_FLAGS = (
    *("--decode-step-seconds", "0.01", "--mean-reply-tokens", "80"),
    # A router that leaves it to the surviving leg to give up gets its answer in time.
    *("--disaggregation-timeout", "5"),
)


@dataclass(slots=True)
class Member:
    role: Role
    over_http: bool
    model: Path
    stack: AsyncExitStack
    port: int
    bootstrap_port: int
    server: Server | None = None

    async def start(self, *own_flags: str) -> None:
        flags = [*_SIMULATOR_FLAGS, *own_flags, "--disaggregation-mode", self.role]
        flags += HTTP_WORKER if self.over_http else ()
        if self.role == "prefill":
            flags += ["--disaggregation-bootstrap-port", str(self.bootstrap_port)]
        starting = start_simulator(self.model, flags, self.port)
        self.server = await self.stack.enter_async_context(starting)

    async def suffer(self, fault: Fault) -> None:
        """Returns when the worker serves again."""
        assert self.server is not None
        process = self.server.process
        if fault != "kill":
            process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(_FREEZE_SECONDS)
        if fault == "freeze":
            process.send_signal(signal.SIGCONT)
        else:
            process.kill()
            await self.start()

    async def replace(self, *, hangs: bool) -> None:
        """One that `hangs` passes its probes and does no work, as when its scheduler is frozen."""
        assert self.server is not None
        self.server.process.kill()
        await asyncio.sleep(_FREEZE_SECONDS)  # for the router's probes to notice
        await self.start(*(("--fault", "hang") if hangs else ()))


@dataclass(frozen=True, slots=True)
class Fleet:
    members: list[Member]

    @property
    def servers(self) -> list[Server]:
        return [member.server for member in self.members if member.server]

    def router_flags(self) -> list[str]:
        if self.members[0].role == "null":
            return ["--worker-urls", *(server.url for server in self.servers)]
        flags = ["--pd-disaggregation"]
        for member, server in zip(self.members, self.servers, strict=True):
            flags += [f"--{member.role}", server.url]
            if member.role == "prefill":
                flags.append(str(member.bootstrap_port))
        return flags


@asynccontextmanager
async def start_fleet(
    roles: Sequence[Role], model: Path, *, over_http: bool
) -> AsyncIterator[Fleet]:
    async with AsyncExitStack() as stack:
        members = [
            Member(role, over_http, model, stack, free_port(), free_port()) for role in roles
        ]
        await together(*(member.start() for member in members))
        yield Fleet(members)
