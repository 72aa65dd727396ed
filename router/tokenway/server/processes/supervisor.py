"""The parent process. It serves no request: it holds the port, and passes messages on."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from msgspec import msgpack

from tokenway.api.http.listening import BACKLOG, local_url, log_ports
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError
from tokenway.config.sources.rereading import ConfigFile
from tokenway.peers import Peers, open_peers
from tokenway.peers.messages import Reloaded, Started
from tokenway.server.processes.admission import new_shared_counts
from tokenway.server.processes.metrics import MergedMetrics
from tokenway.server.processes.slot import ProcessSlot
from tokenway.server.reloading import Reloader
from tokenway.server.scraping import serve_metrics
from tokenway.store import remove_temporary_store

# For a process to end once it has been told to abort its requests.
_EXIT_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Supervisor:
    url: str
    peers: Peers
    slots: dict[ProcessSlot, asyncio.Task[None]]
    reload: Callable[[], object]

    async def is_ready(self) -> bool:
        answers = await self.peers.readiness_of_processes()
        return bool(answers) and all(answers)

    async def drain(self, seconds: float | None) -> None:
        await self._signal_all(signal.SIGTERM, seconds)

    async def stop(self) -> None:
        await self._signal_all(signal.SIGINT, _EXIT_SECONDS)
        await self._signal_all(signal.SIGKILL, None)

    async def _signal_all(self, number: int, seconds: float | None) -> None:
        for slot in self.slots:
            slot.stop(number)
        await asyncio.wait(self.slots.values(), timeout=seconds)


@asynccontextmanager
async def open_processes(
    config: RouterConfig, file: ConfigFile | None
) -> AsyncIterator[Supervisor]:
    config.check()
    reloader = Reloader(config, file)
    live = reloader.live
    async with AsyncExitStack() as stack:
        shares = _share_port(config.host, config.port, "--port", config.processes)
        for share in shares:
            for held in share:
                stack.enter_context(held).listen(BACKLOG)
        url = local_url(config.host, shares[0][0].getsockname()[1], has_tls=bool(live.server_tls))
        if config.grpc_port is not None:
            # grpcio binds its own sockets. This one only settles the number, and keeps it.
            [kept] = _share_port(config.host, config.grpc_port, "--grpc-port", 1)
            ports = [stack.enter_context(held).getsockname()[1] for held in kept]
            config = replace(config, grpc_port=ports[0])
        counts = stack.enter_context(new_shared_counts(config.processes))
        peers = await stack.enter_async_context(open_peers(config))
        stack.callback(remove_temporary_store, peers.bus.router)
        slots = [ProcessSlot(config, live, peers, counts, *each) for each in enumerate(shares)]
        bus = peers.bus
        live.at_change.append(lambda new: bus.send(Reloaded(msgpack.encode(new)), bus.router))
        stack.callback(asyncio.create_task(reloader.run()).cancel)
        bus.on(Started, lambda sender, started: _report_start(slots, sender, started))
        metrics = MergedMetrics(peers, lambda: {slot.name for slot in slots}, reloader.failures)
        stack.callback(asyncio.create_task(metrics.keep_recent()).cancel)
        await serve_metrics(config, metrics.gather, peers, stack)
        running = {slot: asyncio.create_task(slot.run()) for slot in slots}
        supervisor = Supervisor(url, peers, running, reloader.reload)
        stack.push_async_callback(supervisor.stop)
        for slot in slots:
            if problem := await asyncio.shield(slot.first_start):
                raise ConfigError(problem)
        log_ports(url, config.grpc_port)
        yield supervisor


def _report_start(slots: Sequence[ProcessSlot], sender: str, started: Started) -> None:
    for slot in slots:
        if slot.name == sender:
            slot.report_start(started.problem)


def _share_port(host: str, port: int, flag: str, count: int) -> list[list[socket.socket]]:
    """For each of `count` processes, a bound socket at each of the host's addresses.

    The parent holds them, so a waiting connection outlasts a process.
    """
    host, shares = host.strip("[]"), [list[socket.socket]() for _ in range(count)]
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        with ExitStack() as unless_failed:
            for family, address in dict.fromkeys((info[0], info[4]) for info in found):
                # Without SO_REUSEPORT first, or it could share its port with another router.
                with _bind(family, (address[0], port, *address[2:]), shared=False) as alone:
                    address = alone.getsockname()
                port = address[1]
                for share in shares:
                    share.append(unless_failed.enter_context(_bind(family, address, shared=True)))
            unless_failed.pop_all()
    except OSError as error:
        raise ConfigError(f"{flag}: cannot listen on {host}:{port}: {error}") from None
    return shares


def _bind(family: int, address: tuple[object, ...], *, shared: bool) -> socket.socket:
    bound = socket.socket(family)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
        bound.bind(address)
    except OSError:
        bound.close()
        raise
    return bound
