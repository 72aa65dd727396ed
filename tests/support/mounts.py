"""Files that change under a running router."""

import hashlib
import itertools
import shutil

from tests.support.peers import eventually


class Mount:
    """A folder that is laid out, and updated, as a kubelet does it for a Secret."""

    def __init__(self, folder):
        self._folder = folder
        self._versions = itertools.count()
        folder.mkdir()

    def __truediv__(self, name):
        return self._folder / name

    def update(self, **files):
        data, version = self / "..data", self / f"..{next(self._versions)}"
        old = data.resolve() if data.exists() else None
        shutil.copytree(old, version) if old else version.mkdir()
        for name, content in files.items():
            (version / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (self / "..data_tmp").symlink_to(version.name)
        (self / "..data_tmp").replace(data)
        for name in files:
            if not (self / name).is_symlink():
                (self / name).symlink_to(f"..data/{name}")
        if old:
            shutil.rmtree(old)


async def until_loaded(client, label, *paths, processes=1):
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]

    async def is_loaded():
        return await client.metric("tokenway_loaded_files", file=label, digest=digest) == processes

    await eventually(is_loaded)


async def until_refused(client, label, count=1):
    async def is_counted():
        return await client.metric("tokenway_reload_failures_total", file=label) == count

    await eventually(is_counted)
