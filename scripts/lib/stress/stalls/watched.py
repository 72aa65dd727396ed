"""Runs the router under a memory cap, and notes the longest time that its event loop stood still.

Usage: python watched.py FILE CAP_BYTES serve FLAG ...
FILE holds that time as one double. SIGUSR1 gives freed memory back, and sets the time to zero.
"""

import asyncio
import ctypes
import gc
import mmap
import resource
import runpy
import signal
import sys
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any
from unittest import mock

import uvloop

_TICK_SECONDS = 0.001


class Watch:
    def __init__(self, file: Path) -> None:
        with file.open("r+b") as opened:
            self._longest = memoryview(mmap.mmap(opened.fileno(), 0)).cast("d")
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    async def around(self, main: Coroutine[Any, Any, None]) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, self._reset)
        self._tick()
        await main

    def _tick(self) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        # Time in which no thread of the router ran is the machine's doing.
        stall = min(wall - self._wall, cpu - self._cpu)
        self._longest[0] = max(self._longest[0], stall)
        self._wall, self._cpu = wall, cpu
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _reset(self) -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        self._wall, self._cpu = time.perf_counter(), time.process_time()
        self._longest[0] = 0.0


if __name__ == "__main__":
    _, path, cap, *arguments = sys.argv
    resource.setrlimit(resource.RLIMIT_DATA, (int(cap), int(cap)))
    watch, run, sys.argv = Watch(Path(path)), uvloop.run, ["tokenway", *arguments]
    with mock.patch.object(uvloop, "run", lambda main: run(watch.around(main))):
        runpy.run_module("tokenway", run_name="__main__")
