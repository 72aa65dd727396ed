"""Routers of other revisions of the project, run on this environment's dependencies."""

import asyncio
import io
import os
import subprocess
import tarfile
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.support.processes import free_port, tokenway, wait_until_ready

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "c0cdb0b"
_SOURCE_FOLDERS = ("router", "pipeline")


def export(revision, folder):
    """Writes the revision's source into the folder. Raises LookupError if git lacks it."""
    command = ["git", "-C", ROOT, "archive", "--end-of-options", revision, *_SOURCE_FOLDERS]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise LookupError(f"git has no revision {revision!r}") from None
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return Path(folder)


@asynccontextmanager
async def router_of(checkout, *flags, **options):
    """`tokenway serve`, from the source in that folder."""
    # Without this, a wrong folder would silently run the installed package.
    assert (checkout / "router/tokenway/__main__.py").exists(), f"{checkout} is no checkout"
    path = os.pathsep.join(str(checkout.resolve() / name) for name in _SOURCE_FOLDERS)
    port = free_port()
    ports = ["--host", "127.0.0.1", "--port", port, "--prometheus-port", 0]
    url, environment = f"http://127.0.0.1:{port}", os.environ | {"PYTHONPATH": path}
    with tokenway("serve", *ports, *flags, env=environment, **options) as process:
        await asyncio.to_thread(wait_until_ready, url, process, path="/health")
        yield SimpleNamespace(url=url, process=process)
