"""Real `tokenway` processes."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

TOKENWAY = [sys.executable, "-m", "tokenway"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@contextmanager
def tokenway(*arguments, **options):
    process = subprocess.Popen([*TOKENWAY, *map(str, arguments)], text=True, **options)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def wait_until_ready(url, process, seconds=90):
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(url + "/readiness").close()
        except OSError:
            time.sleep(0.05)
        else:
            return
    raise AssertionError(f"{url} did not become ready; exit status {process.poll()}")
