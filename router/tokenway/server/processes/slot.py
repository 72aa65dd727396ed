"""Keeps one child process running on one share of the port, and replaces a dead or hung one."""

import asyncio
import itertools
import logging
import pickle
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from tokenway.config import RouterConfig
from tokenway.peers import Peers
from tokenway.peers.bus import HEARTBEAT_SECONDS
from tokenway.peers.messages import Gone
from tokenway.server.live_settings import FileSettings, LiveSettings
from tokenway.server.processes.admission import SharedCounts
from tokenway.server.processes.pipe import Pipe

logger = logging.getLogger(__name__)

# Not multiprocessing, which a daemon process may not use, and which would import a trainer's
# main module again. The parent's path finds this package, and the user's policy.
_CHILD_MAIN = """
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The parent reads the files.
sys.path[:] = pickle.load(sys.stdin.buffer)
from tokenway.server.processes.child import main
main(pickle.load(sys.stdin.buffer))
"""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
# A process sends no heartbeats until it has imported its modules.
_IMPORT_SECONDS = 60.0
_serial_numbers = itertools.count()


@dataclass(frozen=True, slots=True)
class ChildArguments:
    """Pickled to the process's standard input, since a command line would show the keys."""

    config: RouterConfig
    # It begins as the others did, and then takes up what has changed.
    first_settings: FileSettings
    current_settings: FileSettings
    router: str
    router_started: int
    process: str
    slot: int
    # Descriptors.
    pipe: int
    counts: int
    sockets: list[int]


class ProcessSlot:
    def __init__(
        self,
        config: RouterConfig,
        live: LiveSettings,
        peers: Peers,
        counts: SharedCounts,
        number: int,
        sockets: list[socket.socket],
    ) -> None:
        self._config = config
        self._live = live
        self._peers = peers
        self._counts = counts
        self._number = number
        self._sockets = sockets
        self._process: asyncio.subprocess.Process | None = None
        self._stopping = asyncio.Event()
        self._reports = asyncio.Queue[str | None]()
        self.name: str | None = None  # of its process, while there is one
        # What kept its first process from serving, if anything.
        self.first_start: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    def report_start(self, problem: str | None) -> None:
        self._reports.put_nowait(problem)

    def stop(self, signal_number: int) -> None:
        self._stopping.set()
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.send_signal(signal_number)

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while not self._stopping.is_set():
            try:
                problem = await self._run_one()
            except OSError as error:
                problem = f"--processes: cannot start a process: {error}"
            if problem is None:
                pause = _FIRST_PAUSE
            elif not self.first_start.done():
                self.first_start.set_result(problem)
                break
            elif not self._stopping.is_set():
                logger.error("a process did not start, and is tried again: %s", problem)
                self._turn_connections_away()
                pause = min(2 * pause, _LONGEST_PAUSE)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), 0 if problem is None else pause)
        self._turn_connections_away()

    async def _run_one(self) -> str | None:
        """Why it never served, if it did not."""
        self._reports = reports = asyncio.Queue[str | None]()
        async with self._child() as (process, pipe):
            pipe.closed.add_done_callback(
                lambda _: reports.put_nowait("--processes: a process ended while it was starting")
            )
            if problem := await reports.get():
                return problem
            if not self.first_start.done():
                self.first_start.set_result(None)
            status = await process.wait()
        if not self._stopping.is_set():
            logger.warning("process %d ended with status %d, and is replaced", process.pid, status)
        return None

    @asynccontextmanager
    async def _child(self) -> AsyncIterator[tuple[asyncio.subprocess.Process, Pipe]]:
        bus, serial = self._peers.bus, f"{next(_serial_numbers):08d}"
        name, (ours, theirs) = f"{bus.router}{serial}/", socket.socketpair()
        pipe = await Pipe.open(ours, bus, name)
        try:
            with theirs:
                self._process = process = await self._spawn(serial, theirs)
            self.name = name
            if self._stopping.is_set():
                process.kill()
            watching = asyncio.create_task(self._kill_if_hung(process, pipe))
            pipe.closed.add_done_callback(lambda _: watching.cancel())
            yield process, pipe
        finally:
            if self._process is not None:
                with suppress(ProcessLookupError):
                    self._process.kill()
                await self._process.wait()
            pipe.close()
            self._process = self.name = None
            self._counts.clear(self._number)
            bus.broadcast(Gone(name))

    async def _kill_if_hung(self, process: asyncio.subprocess.Process, pipe: Pipe) -> None:
        if not (limit := self._config.process_hang_timeout_secs):
            return
        # Counted in rounds, so that a pause of the whole machine is not taken for a hang.
        silence, reads = -_IMPORT_SECONDS, 0
        while silence < limit + HEARTBEAT_SECONDS:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            silence = silence + HEARTBEAT_SECONDS if pipe.reads == reads else 0
            reads = pipe.reads
        logger.error("process %d has been silent for over %g s, and is killed", process.pid, limit)
        with suppress(ProcessLookupError):
            process.kill()

    async def _spawn(self, serial: str, pipe: socket.socket) -> asyncio.subprocess.Process:
        arguments = ChildArguments(
            self._config,
            self._live.first,
            self._live.current,
            self._peers.bus.router,
            self._peers.router_started,
            serial,
            self._number,
            pipe.fileno(),
            self._counts.descriptor,
            [held.fileno() for held in self._sockets],
        )
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", _CHILD_MAIN),
            stdin=asyncio.subprocess.PIPE,
            pass_fds=[arguments.pipe, arguments.counts, *arguments.sockets],
            start_new_session=True,  # Ctrl-C reaches the parent alone.
        )
        assert process.stdin is not None
        process.stdin.write(pickle.dumps(sys.path) + pickle.dumps(arguments))
        process.stdin.close()
        return process

    def _turn_connections_away(self) -> None:
        """The other processes get them, until one listens on these sockets again."""
        for held in self._sockets:
            with suppress(OSError):
                held.shutdown(socket.SHUT_RDWR)
