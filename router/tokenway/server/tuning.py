"""Sets up a process that will route: its logs, its descriptors and its memory."""

import asyncio
import ctypes
import gc
import os
import platform
import resource
from collections.abc import Callable
from contextlib import suppress

from tokenway.config import RouterConfig
from tokenway.observability.logs import configure_logging

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_KEPT_BYTES = 1 << 30
_LARGEST_HEAP_BLOCK = 4 << 20
_TRIM_SECONDS = 30.0


def set_up_process(config: RouterConfig) -> None:
    configure_logging(config.log_level, as_json=config.log_json)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Each request takes a descriptor, or three on a pair of HTTP workers.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 2**20, most))
    # Requests make many short-lived containers and few cycles, so collect rarely.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


async def keep_heap(is_busy: Callable[[], object]) -> None:
    """Keeps freed memory for the next large reply, and gives it back when the router is idle.

    By default glibc returns it at once, and faulting it in again costs more than relaying it.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        if not is_busy():  # Trimming holds up the loop.
            libc.malloc_trim(0)
