"""Routers of several processes, and a store for replicas."""

import asyncio
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import aiohttp
import psutil
from valkey import Valkey, ValkeyError

from tests.support.clusters import Cluster
from tests.support.processes import free_port, tokenway, wait_until_ready
from tests.support.tools import program

PASSWORD = "hush-hush"


async def eventually(probe, seconds=30):
    """Waits until the coroutine function gives something true, and gives that."""
    async with asyncio.timeout(seconds):
        while not (result := await probe()):
            await asyncio.sleep(0.02)
    return result


class Store:
    """A Valkey that keeps nothing on disk, so it always comes back empty."""

    def __init__(self, folder):
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = Valkey.from_url(self.url, decode_responses=True)
        self._folder = folder

    async def start(self):
        flags = f"--port {self.port} --bind 127.0.0.1 --requirepass {PASSWORD} --save".split()
        self._process = subprocess.Popen(
            [program("valkey-server"), *flags, ""], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        await eventually(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self.client.close()

    async def _answers(self):
        try:
            return self.client.ping()
        except ValkeyError:
            return False


class Processes:
    def __init__(self, process, port, metrics_port, stack):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.metrics_url = f"http://127.0.0.1:{metrics_port}/metrics"
        self._stack = stack

    @property
    def children(self):
        return psutil.Process(self.process.pid).children()

    async def client(self, connections=0):
        connector = aiohttp.TCPConnector(limit=connections, keepalive_timeout=600)
        session = await self._stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        return Cluster(self, [], session)

    async def client_of(self, child):
        """It has one connection to the router's port, and that process holds it."""
        while True:
            client = await self.client(connections=1)
            async with client.session.get(self.url + "/health") as response:
                await response.read()
            [[(protocol, _)]] = client.session.connector._conns.values()
            ours = protocol.transport.get_extra_info("sockname")
            if any(connection.raddr == ours for connection in child.net_connections()):
                return client
            await client.session.close()

    async def sides(self):
        """For each process: itself, and clients for a call and for a request that stays open."""
        return [
            SimpleNamespace(
                child=child, calls=await self.client_of(child), waits=await self.client_of(child)
            )
            for child in self.children
        ]


@asynccontextmanager
async def two_processes(*flags, **options):
    port, metrics_port = free_port(), free_port()
    common = ["--processes", 2, "--port", port, "--prometheus-port", metrics_port]
    async with AsyncExitStack() as stack:
        process = stack.enter_context(tokenway("serve", *common, *flags, **options))
        router = Processes(process, port, metrics_port, stack)
        await asyncio.to_thread(wait_until_ready, router.url, process, path="/health")
        yield router


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
