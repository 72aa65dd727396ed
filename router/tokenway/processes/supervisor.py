"""The parent process. It serves no request: it holds the port, and passes messages on."""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from tokenway.api.listening import BACKLOG, local_url, log_ports
from tokenway.config import RouterConfig
from tokenway.observability.scraping import serve_metrics
from tokenway.options import ConfigError
from tokenway.peers import Peers, open_peers
from tokenway.peers.messages import Started
from tokenway.processes.admission import new_board
from tokenway.processes.keeper import Keeper
from tokenway.processes.metrics import MergedMetrics
from tokenway.processes.ports import share_port

# For a process to end once it has been told to abort its requests.
_EXIT_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Supervisor:
    url: str
    peers: Peers
    keepers: dict[Keeper, asyncio.Task[None]]

    async def is_ready(self) -> bool:
        answers = await self.peers.readiness_of_processes()
        return bool(answers) and all(answers)

    async def drain(self, seconds: float | None) -> None:
        await self._signal_all(signal.SIGTERM, seconds)

    async def stop(self) -> None:
        await self._signal_all(signal.SIGINT, _EXIT_SECONDS)
        await self._signal_all(signal.SIGKILL, None)

    async def _signal_all(self, number: int, seconds: float | None) -> None:
        for keeper in self.keepers:
            keeper.stop(number)
        await asyncio.wait(self.keepers.values(), timeout=seconds)


@asynccontextmanager
async def open_processes(config: RouterConfig) -> AsyncIterator[Supervisor]:
    config.check()
    async with AsyncExitStack() as stack:
        shares = share_port(config.host, config.port, "--port", config.processes)
        for share in shares:
            for held in share:
                stack.enter_context(held).listen(BACKLOG)
        url = local_url(config.host, shares[0][0].getsockname()[1], config.server_tls())
        if config.grpc_port is not None:
            # grpcio binds its own sockets. This one only settles the number, and keeps it.
            [kept] = share_port(config.host, config.grpc_port, "--grpc-port", 1)
            ports = [stack.enter_context(held).getsockname()[1] for held in kept]
            config = replace(config, grpc_port=ports[0])
        board = stack.enter_context(new_board(config.processes))
        peers = await stack.enter_async_context(open_peers(config))
        keepers = [Keeper(config, peers, board, *share) for share in enumerate(shares)]
        peers.bus.on(Started, lambda sender, started: _pass_on(keepers, sender, started))
        metrics = MergedMetrics(peers, lambda: {keeper.name for keeper in keepers})
        stack.callback(asyncio.create_task(metrics.keep_recent()).cancel)
        await serve_metrics(config, metrics.gather, peers, stack)
        supervisor = Supervisor(url, peers, {k: asyncio.create_task(k.run()) for k in keepers})
        stack.push_async_callback(supervisor.stop)
        for keeper in keepers:
            if problem := await asyncio.shield(keeper.first_start):
                raise ConfigError(problem)
        log_ports(url, config.grpc_port)
        yield supervisor


def _pass_on(keepers: Sequence[Keeper], sender: str, started: Started) -> None:
    for keeper in keepers:
        if keeper.name == sender:
            keeper.report_start(started.problem)
