"""Samples a Python process with py-spy."""

import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benchmark.errors import BenchmarkError
from benchmark.processes import Process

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
