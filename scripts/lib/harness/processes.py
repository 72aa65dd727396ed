"""Child processes that never outlive the script that started them, and that script's exit."""

import argparse
import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from unittest import mock

import msgspec
import uvloop

from tokenway.fleet.hub import ModelNotFoundError


class BenchmarkError(Exception):
    """A process failed or a reply was wrong, so no figure can be trusted."""


T = TypeVar("T")

LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_LOG_TAIL_BYTES = 3000
_POLL_SECONDS = 0.01
_LIBC = ctypes.CDLL(None)
_ports_given: set[int] = set()


class Process:
    """Runs in a process group of its own, which is killed at the end of a `with` block."""

    def __init__(self, name: str, command: Sequence[object]) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._launched = time.perf_counter()
        try:
            self._child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
                preexec_fn=_die_with_parent,
            )
        except OSError as error:
            self._log.close()
            raise BenchmarkError(f"cannot start {name}: {error}") from error
        self.pid = self._child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.kill()
        if isinstance(error, Exception) and (tail := self.log_tail()):
            error.add_note(f"\nThe end of {self.name}'s log:\n{tail}")
        self._log.close()

    @property
    def exit_status(self) -> int | None:
        return self._child.poll()

    def send_signal(self, number: signal.Signals) -> None:
        """Reaches the process's children too."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._child.wait()

    def log_tail(self) -> str:
        log = self._log.fileno()
        start = max(0, os.fstat(log).st_size - _LOG_TAIL_BYTES)
        return os.pread(log, _LOG_TAIL_BYTES, start).decode(errors="replace").strip()

    async def wait_until(self, ready: Callable[[], Awaitable[bool]], seconds: float = 60) -> float:
        """Returns the seconds from launch until `ready` held."""
        try:
            async with asyncio.timeout(seconds):
                while not await ready():
                    if self.exit_status is not None:
                        raise BenchmarkError(f"{self.name} exited with status {self.exit_status}")
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise BenchmarkError(f"{self.name} was not ready after {seconds:g} s") from None
        return time.perf_counter() - self._launched


def free_port() -> int:
    """Never the same one twice, since its owner may not have bound it yet."""
    while True:
        with socket.socket() as probe:
            probe.bind((LOOPBACK, 0))
            port: int = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


@contextmanager
def bytecode_cached() -> Iterator[None]:
    """Gives children a scratch cache where bytecode is off, or each launch would time a compile."""
    with ExitStack() as stack:
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bytecode-"))
            changes = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
            stack.enter_context(mock.patch.dict(os.environ, changes))
        yield


def run_until_signalled(main: Coroutine[Any, Any, T]) -> T:
    """Runs `main`. A signal unwinds it, and comes out as `KeyboardInterrupt`."""

    async def guarded() -> T:
        task = asyncio.ensure_future(main)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return uvloop.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


def _die_with_parent() -> None:
    """Covers the exit that runs no cleanup: a SIGKILL of the script."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def run_or_exit(program: str, main: Coroutine[Any, Any, T]) -> T:
    try:
        with bytecode_cached():
            return run_until_signalled(main)
    except (BenchmarkError, ModelNotFoundError) as error:
        sys.exit("\n".join([f"{program}: {error}", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        sys.exit(130)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def write_json(file: Path, figures: object) -> None:
    file.write_bytes(msgspec.json.format(msgspec.json.encode(figures)) + b"\n")
