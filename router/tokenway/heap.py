"""Keeps freed memory for the next large reply, and gives it back when the router is idle.

By default glibc returns it at once, and faulting it in again costs more than relaying it.
"""

import asyncio
import ctypes
import platform
from collections.abc import Callable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_KEPT_BYTES = 1 << 30
_LARGEST_HEAP_BLOCK = 4 << 20
_TRIM_SECONDS = 30.0


async def keep_heap(is_busy: Callable[[], object]) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        if not is_busy():  # Trimming holds up the loop.
            libc.malloc_trim(0)
