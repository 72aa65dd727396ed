"""Real `tokenway` processes."""

import itertools
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

TOKENWAY = [sys.executable, "-m", "tokenway"]


# Below the ports that the kernel hands out, and apart from those of other test processes.
_PORTS = itertools.count(12_000 + os.getpid() % 150 * 100)


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError


@contextmanager
def tokenway(*arguments, **options):
    process = subprocess.Popen([*TOKENWAY, *map(str, arguments)], text=True, **options)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def wait_until_ready(url, process, seconds=90, path="/readiness"):
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(url + path).close()
        except OSError:
            time.sleep(0.05)
        else:
            return
    raise AssertionError(f"{url} did not become ready; exit status {process.poll()}")
