"""CPU time, memory, sockets and profile of a process together with its descendants."""

import re
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from lib.harness.processes import BenchmarkError, Process

_CPUCLOCK_SCHED = 2


def cpu_seconds(pid: int) -> float:
    """User and system time of every thread, ended ones included."""
    return _sum_over_family(pid, _cpu_seconds)


def resident_bytes(pid: int) -> int:
    return int(_sum_over_family(pid, lambda process: _status_bytes(process, "VmRSS")))


def peak_resident_bytes(pid: int) -> int:
    """The kernel's high-water mark since launch or a reset. Sampling would miss spikes."""
    return int(_sum_over_family(pid, lambda process: _status_bytes(process, "VmHWM")))


def reset_peak(pid: int) -> None:
    """Lowers the high-water mark to what is resident now."""
    _sum_over_family(pid, lambda process: Path(f"/proc/{process.pid}/clear_refs").write_text("5"))


def open_sockets(pid: int) -> int:
    return int(_sum_over_family(pid, lambda process: len(process.net_connections("tcp"))))


def _sum_over_family(pid: int, read: Callable[[psutil.Process], float]) -> float:
    root = psutil.Process(pid)
    total = read(root)
    for child in root.children(recursive=True):
        with suppress(psutil.NoSuchProcess, OSError):  # It ended after it was listed.
            total += read(child)
    return total


def _cpu_seconds(process: psutil.Process) -> float:
    # What clock_getcpuclockid(3) returns: a nanosecond clock, where /proc counts 10 ms ticks.
    clock = (~process.pid << 3) | _CPUCLOCK_SCHED
    ticks = process.cpu_times()
    ended_children: float = ticks.children_user + ticks.children_system
    return time.clock_gettime(clock) + ended_children


def _status_bytes(process: psutil.Process, field: str) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    found = re.search(rf"^{field}:\s+(\d+) kB", status, re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


_FORMAT_OF_SUFFIX = {".svg": "flamegraph", ".json": "speedscope"}


@asynccontextmanager
async def profiled(pid: int, file: Path) -> AsyncIterator[None]:
    command = [
        *("py-spy", "record", "--pid", pid, "--subprocesses", "--rate", 250, "--nonblocking"),
        *("--format", _FORMAT_OF_SUFFIX.get(file.suffix, "raw"), "--output", file),
    ]
    with Process("py-spy", command) as spy:

        async def is_sampling() -> bool:
            return "Sampling" in spy.log_tail()

        async def has_exited() -> bool:
            return spy.exit_status is not None

        await spy.wait_until(is_sampling)
        yield
        spy.send_signal(signal.SIGINT)  # It writes the file on its way out.
        await spy.wait_until(has_exited)
        if spy.exit_status:
            raise BenchmarkError(f"py-spy exited with status {spy.exit_status}")
